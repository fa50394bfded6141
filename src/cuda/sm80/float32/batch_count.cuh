// A warp finds its work tile by counting through the batch, with a lane for each sequence. A slot
// is a work tile for each head group.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/sm80/float32/arguments.hpp"

namespace rapt::cuda::float32 {

// The rows that get a result, which includes a dense tensor's padding.
RAPT_DEVICE core::Span rows_of(const core::Problem& problem, int index, int64_t before) {
  if (problem.queries.storage == core::Storage::dense)
    return {0, static_cast<int32_t>(problem.queries.capacity)};
  return core::find_span(problem.queries, index, index + 1 == problem.batch, before);
}

// How many key tiles a sequence has, near enough to share out the splits.
template <int Keys>
RAPT_DEVICE uint32_t steps_of(const Arguments& arguments, int index) {
  const uint32_t keys = core::find_span(arguments.job.problem.keys, index, false, 0).length;
  return (min(keys, arguments.most_seen_keys) + Keys - 1) / Keys;
}

// About how many key tiles a split has. A short call gets about one wave of work tiles, and a long
// one kCountedWaves, so that the ones which end early are followed by others.
template <int Keys>
RAPT_DEVICE uint32_t steps_of_split(const Arguments& arguments) {
  constexpr float kLongSplit = 12;
  constexpr float kRoomForRounding = 1.2F;
  const core::Problem& problem = arguments.job.problem;
  float steps = 0;
#pragma unroll 1
  for (int own = lane_id(); own < problem.batch; own += 32) {
    const int tiles = arguments.tiles_of(rows_of(problem, own, 0));
    steps += static_cast<float>(tiles) * static_cast<float>(steps_of<Keys>(arguments, own));
  }
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    steps += __shfl_xor_sync(kWholeWarp, steps, distance);
  const float share = steps * arguments.share_of_worker;
  return static_cast<uint32_t>(
             fmaxf(share / kCountedWaves, fminf(share * kRoomForRounding, kLongSplit))) +
         1;
}

// What some sequences add to the schedule, for one head group, and in queries and not rows.
struct SlotCounts {
  int32_t slots = 0;
  int32_t split_queries = 0;
  int32_t partial_queries = 0;

  RAPT_DEVICE SlotCounts operator+(SlotCounts other) const {
    return {slots + other.slots, split_queries + other.split_queries,
            partial_queries + other.partial_queries};
  }
};

// Returns the join of `earlier` and the lower lanes' values, and adds all lanes' to `earlier`.
template <class T, class Join>
RAPT_DEVICE T scan_lanes(T own, T& earlier, Join join) {
  typename cub::WarpScan<T>::TempStorage nothing;
  T before, added;
  cub::WarpScan<T>(nothing).ExclusiveScan(own, before, earlier, join, added);
  earlier = join(earlier, added);
  return before;
}

// The run of a sequence, as far as the combine reads it. All its rows are split, padding too.
RAPT_DEVICE core::Run run_of(const Job& job, int index, core::Span rows, int splits,
                             SlotCounts before) {
  const int64_t heads = job.problem.q_heads;
  core::Run run{.before = {0, before.split_queries * heads, before.partial_queries * heads},
                .splits = splits};
  run.sequence.first_query_row = rows.first_row;
  run.sequence.index = index;
  run.sequence.queries = rows.length;
  return run;
}

// Slot -1 has no work tile. It fills the rows of no sequence, and writes the runs for the combine.
template <int Keys>
RAPT_DEVICE Position count_to_slot(const Arguments& arguments, int slot, int head_group) {
  const Job& job = arguments.job;
  const core::Problem& problem = job.problem;
  const bool may_split = arguments.most_splits > 1;
  const uint32_t split_steps = may_split ? steps_of_split<Keys>(arguments) : 0;
  const bool is_packed = problem.queries.storage == core::Storage::packed ||
                         problem.keys.storage == core::Storage::packed;
  core::TokensBefore earlier_tokens;
  SlotCounts earlier;
  int64_t owned_until = 0;
#pragma unroll 1
  for (int first = 0; first <= problem.batch; first += 32) {
    const int own = first + lane_id();
    const bool exists = own < problem.batch;
    core::TokensBefore tokens;
    if (is_packed)
      tokens = scan_lanes(exists ? core::tokens_of(problem, own) : tokens, earlier_tokens,
                          [&](auto a, auto b) { return core::join(problem, a, b); });
    core::Span rows{problem.queries.capacity};
    int splits = 1;
    if (exists) {
      rows = rows_of(problem, own, tokens.queries);
      if (may_split && rows.valid)
        splits =
            core::clamp<uint32_t>((steps_of<Keys>(arguments, own) + split_steps / 2) / split_steps,
                                  1, arguments.most_splits);
    }
    const int tiles = arguments.tiles_of(rows);
    const int split_queries = splits > 1 ? rows.length : 0;
    const SlotCounts before =
        scan_lanes(SlotCounts{tiles * splits, split_queries, split_queries * splits}, earlier,
                   ::cuda::std::plus<>{});

    if (slot < 0) [[unlikely]] {
      if (may_split && head_group == 0 && own <= problem.batch)
        job.schedule.runs[own] = run_of(job, own, rows, splits, before);
      if (!problem.fills_unowned_rows()) continue;
      const int64_t end = rows.first_row + rows.length;
      const int64_t previous = __shfl_up_sync(kWholeWarp, end, 1);
      fill_gap_of_each_lane(problem, {lane_id() == 0 ? owned_until : previous, rows.first_row},
                            head_group, job.tiling.head_groups);
      owned_until = __shfl_sync(kWholeWarp, end, 31);
    } else if (warp_uniform(slot < earlier.slots)) {
      const int lane = __popc(__ballot_sync(kWholeWarp, before.slots <= slot)) - 1;
      const auto take = [lane](auto value) { return __shfl_sync(kWholeWarp, value, lane); };
      // From the last tile, which under a causal mask is the longest.
      const uint32_t from_end = take(before.slots + tiles * splits) - 1 - slot;
      Position found{first + lane, head_group, static_cast<int32_t>(from_end)};
      found.before = {take(tokens.queries), take(tokens.keys)};
      found.splits = take(splits);
      if (found.splits > 1) {
        found.query_tile = from_end / found.splits;
        found.split = from_end % found.splits;
        found.first_partial = take(run_of(job, own, rows, splits, before)
                                       .first_partial(job.tiling, head_group, found.split));
      }
      return found;
    }
  }
  return {};
}

}  // namespace rapt::cuda::float32
