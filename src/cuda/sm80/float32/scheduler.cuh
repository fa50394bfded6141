// How a CTA of the float32 kernels finds its work tile. Many calls have short ones, so one warp
// does it all before one barrier, and as much as it can while the earlier kernels still run.
#pragma once

#include "cuda/collective/reach.cuh"
#include "cuda/scheduler/page_check.cuh"
#include "cuda/scheduler/static_scheduler.cuh"
#include "cuda/sm80/float32/arguments.hpp"

namespace rapt::cuda::float32 {

// Schedule::run_of by a whole warp, which looks at 32 runs in each round trip.
RAPT_DEVICE const core::Run& find_run(const Schedule& schedule, uint32_t index) {
  if (schedule.runs == nullptr) return schedule.run_of(&core::Counts::work_tiles, index);
  const core::Run* runs = schedule.runs;
#pragma unroll 1
  for (int count = schedule.run_count; count > 1;) {
    const int stride = core::ceil_div(count, 32);
    const int own = lane_id() * stride;
    const bool starts_earlier = own < count && runs[own].before.work_tiles <= index;
    const int skipped = (__popc(__ballot_sync(kWholeWarp, starts_earlier)) - 1) * stride;
    runs += skipped;
    count = min(stride, count - skipped);
  }
  return *runs;
}

// Fits a work tile of the full batch to its sequence. The splits check the pages between them,
// since a NaN in one reaches the whole row.
template <int Keys>
RAPT_DEVICE void read_lengths(const Job& job, core::WorkTile& work) {
  const core::Problem& problem = job.problem;
  work.sequence = core::find_sequence(problem, work.sequence.index, {});
  const int split = work.key_tiles.begin;
  work.key_tiles =
      core::part_of(tiling_with<Keys>(job).tiles_touching(work.sequence.seen_by_any(work.queries)),
                    split, work.splits);
  if (problem.keys.storage == core::Storage::paged &&
      __any_sync(kWholeWarp,
                 finds_bad_page<32, 4>(problem.pages, work.sequence, split, work.splits)))
    work.sequence.poison = NAN;
}

// Calls body(work tile, reach), both of which lie in shared memory.
template <int Keys, bool MayList, class Body>
RAPT_DEVICE void for_each_work_tile(const Arguments& arguments, Body body) {
  const Job& job = arguments.job;
  ptx::pdl_trigger();
  ptx::fetch_argument(arguments);
  wait_for_plan(job);
  for (uint32_t index = blockIdx.x; index < job.work_tiles(); index += gridDim.x) {
    if (warp_id() == 0) {
      const core::Run& run = find_run(job.schedule, index);
      const uint64_t bad_pages = job.schedule.bad_pages_of(run.sequence);
      core::WorkTile work =
          core::find_work<uint32_t>(job.problem, tiling_with<Keys, MayList>(job), run, index);
      if (bad_pages != 0) work.sequence.poison = NAN;
      ptx::pdl_wait();
      if (arguments.reads_lengths) read_lengths<Keys>(job, work);
      const Reach reach = find_reach(job, work);
      if (lane_id() == 0)
        in_shared_memory<core::WorkTile>() = work, in_shared_memory<Reach>() = reach;
    }
    ptx::pdl_wait();
    __syncthreads();
    body(in_shared_memory<core::WorkTile>(), in_shared_memory<Reach>());
    __syncthreads();
  }
}

}  // namespace rapt::cuda::float32
