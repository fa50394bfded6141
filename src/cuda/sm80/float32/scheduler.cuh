// How a CTA of the float32 kernels finds its work tile. Many calls have short ones, so one warp
// does it all before one barrier, and as much as it can while the earlier kernels still run.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/collective/reach.cuh"
#include "cuda/collective/unowned_rows.cuh"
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

// A query tile of a packed batch.
struct PackedTile {
  int32_t sequence = -1;  // if there is none
  int32_t tile = 0;
  core::TokensBefore before;
};

// Counts through the batch's query tiles, with a lane for each sequence. The last `slot` lies past
// them all, and its CTAs fill the rows of no sequence.
RAPT_DEVICE PackedTile scan_batch(const Job& job, int slot, int head_group, bool is_last) {
  const core::Problem& problem = job.problem;
  const auto join = [&](core::TokensBefore a, core::TokensBefore b) {
    return core::join(problem, a, b);
  };
  const bool fills = is_last && problem.fills_unowned_rows();
  core::TokensBefore earlier;
  int64_t owned_until = 0;
#pragma unroll 1
  for (int first = 0; first <= problem.batch; first += 32) {
    const int own = first + lane_id();
    const bool exists = own < problem.batch;
    core::TokensBefore before, added;
    cub::WarpScan<core::TokensBefore>::TempStorage nothing;
    cub::WarpScan<core::TokensBefore>(nothing).ExclusiveScan(
        exists ? core::tokens_of(problem, own) : core::TokensBefore{}, before, earlier, join,
        added);
    earlier = join(earlier, added);
    core::Span rows{problem.queries.capacity};
    if (exists)
      rows = core::find_span(problem.queries, own, own + 1 == problem.batch, before.queries);
    if (fills) {
      const int64_t end = rows.first_row + rows.length;
      const int64_t previous = __shfl_up_sync(kWholeWarp, end, 1);
      fill_gap_of_each_lane(problem, {lane_id() == 0 ? owned_until : previous, rows.first_row},
                            head_group, job.tiling.head_groups);
      owned_until = __shfl_sync(kWholeWarp, end, 31);
    }
    cub::WarpScan<int>::TempStorage none;
    int end, all;
    cub::WarpScan<int>(none).InclusiveSum(core::ceil_div(rows.length, job.tiling.tokens), end, all);
    if (warp_uniform(slot < all)) {
      const int lane = __popc(__ballot_sync(kWholeWarp, end <= slot));
      // From the last tile, which under a causal mask is the longest.
      return {first + lane,
              __shfl_sync(kWholeWarp, end, lane) - 1 - slot,
              {__shfl_sync(kWholeWarp, before.queries, lane),
               __shfl_sync(kWholeWarp, before.keys, lane)}};
    }
    slot -= all;
  }
  return {};
}

// One with no queries is no work.
template <int Keys, bool MayList>
RAPT_DEVICE core::WorkTile find_work(const Arguments& arguments, uint32_t index) {
  const Job& job = arguments.job;
  const core::Problem& problem = job.problem;
  const core::Tiling tiling = tiling_with<Keys, MayList>(job);
  core::WorkTile work;
  core::TokensBefore before;
  if (arguments.planning == Planning::packed_batch) {
    const uint32_t slot = index / tiling.head_groups;
    const auto head_group = static_cast<int>(index - slot * tiling.head_groups);
    ptx::pdl_wait();
    const PackedTile found = scan_batch(job, static_cast<int>(slot), head_group,
                                        index + tiling.head_groups >= job.work_tiles());
    if (found.sequence < 0) return {};
    work.sequence.index = found.sequence;
    work.sequence.rows = core::kMaxTokens;
    core::set_tile(problem, tiling, found.tile, head_group, work);
    before = found.before;
  } else {
    const core::Run& run = find_run(job.schedule, index);
    const uint64_t bad_pages = job.schedule.bad_pages_of(run.sequence);
    work = core::find_work<uint32_t>(problem, tiling, run, index);
    if (bad_pages != 0) work.sequence.poison = NAN;
    ptx::pdl_wait();
    if (arguments.planning == Planning::shared) return work;
  }

  // Fit the work tile to its sequence. The splits check the pages between them, since a NaN in one
  // reaches the whole row.
  work.sequence = core::find_sequence(problem, work.sequence.index, before);
  work.queries.end = min(work.queries.end, work.sequence.rows);
  const int split = work.key_tiles.begin;
  work.key_tiles = core::part_of(tiling.tiles_touching(work.sequence.seen_by_any(work.queries)),
                                 split, work.splits);
  if (problem.keys.storage == core::Storage::paged &&
      __any_sync(kWholeWarp,
                 finds_bad_page<32, 4>(problem.pages, work.sequence, split, work.splits)))
    work.sequence.poison = NAN;
  return work;
}

// Calls body(work tile, reach), both of which lie in shared memory.
template <int Keys, bool MayList, class Body>
RAPT_DEVICE void for_each_work_tile(const Arguments& arguments, Body body) {
  const Job& job = arguments.job;
  auto& work = in_shared_memory<core::WorkTile>();
  auto& reach = in_shared_memory<Reach>();
  ptx::pdl_trigger();
  ptx::fetch_argument(arguments);
  hint::reconverge();
  wait_for_plan(job);
  for (uint32_t index = blockIdx.x; warp_uniform(index < job.work_tiles()); index += gridDim.x) {
    if (warp_id() == 0) {
      const core::WorkTile found = find_work<Keys, MayList>(arguments, index);
      hint::reconverge();
      const Reach its_reach = find_reach(job, found);
      if (lane_id() == 0) work = found, reach = its_reach;
    }
    ptx::pdl_wait();
    __syncthreads();
    if (warp_uniform(!work.queries.empty())) body(work, reach);
    __syncthreads();
  }
}

}  // namespace rapt::cuda::float32
