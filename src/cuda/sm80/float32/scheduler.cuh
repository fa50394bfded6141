// How a CTA of the float32 kernels finds its work tile. Many calls have short ones, so one warp
// does it all before one barrier, and as much as it can while the earlier kernels still run.
#pragma once

#include "cuda/collective/reach.cuh"
#include "cuda/scheduler/page_check.cuh"
#include "cuda/sm80/float32/batch_count.cuh"

namespace rapt::cuda::float32 {

// Schedule::run_of by a whole warp, which looks at 32 runs in each round trip.
RAPT_DEVICE const core::Run& find_run(const Schedule& schedule, uint32_t index) {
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

template <int Keys, bool MayList>
RAPT_DEVICE core::WorkTile find_planned_work(const Job& job, uint32_t index) {
  ptx::pdl_wait();
  if (warp_uniform(index >= job.work_tiles())) return {};
  const core::Run& run = find_run(job.schedule, index);
  const uint64_t bad_pages = job.schedule.bad_pages_of(run.sequence);
  core::WorkTile work =
      core::find_work<uint32_t>(job.problem, tiling_with<Keys, MayList>(job), run, index);
  if (bad_pages != 0) work.sequence.poison = NAN;
  return work;
}

// One with no queries is no work.
template <int Keys, bool MayList>
RAPT_DEVICE core::WorkTile find_work(const Arguments& arguments, uint32_t index) {
  const Job& job = arguments.job;
  const core::Problem& problem = job.problem;
  const core::Tiling tiling = tiling_with<Keys, MayList>(job);
  if (arguments.planning == Planning::planned) [[unlikely]]
    return find_planned_work<Keys, MayList>(job, index);

  const auto& [full_waves, last_wave] = job.schedule.uniform;
  Position position;
  if (arguments.planning >= Planning::counted_batch) [[unlikely]] {
    const int head_group = arguments.by_head_groups.take_remainder(index);
    const auto slot = static_cast<int>(index);
    ptx::pdl_wait();
    if (arguments.planning == Planning::listed_batch) {
      const PackedTile listed = arguments.packed_tiles[slot];
      position = {listed.sequence, head_group, listed.tile};
      position.before = listed.before;
    } else {
      position = count_to_slot<Keys>(arguments, slot - 1, head_group);
    }
    if (position.sequence < 0) return {};
  } else if (index < last_wave.before.work_tiles) [[likely]] {
    position = arguments.full_waves.find(full_waves, tiling, index);
  } else {
    position = arguments.last_wave.find(last_wave, tiling, index);
  }

  const bool reads_lengths = arguments.planning != Planning::equal_lengths;
  core::WorkTile work{full_waves.sequence};
  work.sequence.index = position.sequence;
  if (reads_lengths) {
    ptx::pdl_wait();
    work.sequence = core::find_sequence(problem, position.sequence, position.before);
    // The splits check the pages between them, since a NaN in one reaches the whole row.
    if (problem.keys.storage == core::Storage::paged &&
        __any_sync(kWholeWarp, finds_bad_page<32, 4>(problem.pages, work.sequence, position.split,
                                                     position.splits)))
      work.sequence.poison = NAN;
  }
  core::set_tile(problem, tiling, position.query_tile, position.head_group, work);
  if (position.splits > 1) {
    work.key_tiles = core::part_of(work.key_tiles, position.split, position.splits);
    work.splits = position.splits;
    work.first_partial = position.first_partial + int64_t{work.queries.begin} * tiling.heads;
    // Split 0 alone writes the padding's zeros, unless the combine does.
    if (position.split > 0 && !reads_lengths)
      work.queries.end = core::clamp(work.sequence.queries, work.queries.begin, work.queries.end);
  }
  return work;
}

// Calls body(work tile, reach), both of which lie in shared memory. Only the planning kernel may
// make more work tiles than there are CTAs.
template <int Keys, bool MayList, class Body>
RAPT_DEVICE void for_each_work_tile(const Arguments& arguments, Body body) {
  const Job& job = arguments.job;
  auto& work = in_shared_memory<core::WorkTile>();
  auto& reach = in_shared_memory<Reach>();
  ptx::pdl_trigger();
  ptx::fetch_argument(arguments);
  hint::reconverge();
  for (uint32_t index = blockIdx.x;;) {
    if (warp_id() == 0) {
      const core::WorkTile found = find_work<Keys, MayList>(arguments, index);
      hint::reconverge();
      if (job.problem.ranges) ptx::pdl_wait();
      const Reach its_reach = find_reach(job, found);
      if (lane_id() == 0) work = found, reach = its_reach;
    }
    ptx::pdl_wait();
    __syncthreads();
    if (warp_uniform(!work.queries.empty())) body(work, reach);
    if (arguments.planning != Planning::planned) return;
    index += gridDim.x;
    if (warp_uniform(index >= job.work_tiles())) return;
    __syncthreads();
  }
}

}  // namespace rapt::cuda::float32
