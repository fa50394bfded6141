// Against wave quantisation: where long work tiles of equal length would leave most workers idle
// through a last wave, the last batch-heads are split finely enough to fill it.
#pragma once

#include <initializer_list>

#include "core/schedule/schedule.hpp"

namespace rapt::core {

// Whether the work tiles are about equally long, so that they run in waves.
inline bool is_even(const Load& load) {
  return load.most_steps - load.mean_steps <= load.mean_steps / 4;
}

// An upper bound on a ragged batch's work tiles before splitting.
inline int64_t most_tiles(const Problem& problem, const Tiling& tiling) {
  const int64_t capacity = problem.queries.capacity;
  const int64_t query_tiles = problem.queries.storage == Storage::packed
                                  ? lesser(capacity, capacity / tiling.tokens + problem.batch)
                                  : ceil_div<int64_t>(capacity, tiling.tokens) * problem.batch;
  return query_tiles * tiling.head_groups;
}

namespace detail {

struct WorkTiles {
  int64_t count = 0;
  float steps = 0;  // of each
};

inline WorkTiles work_tiles_of(const Load& one_head, int64_t batch_heads, int32_t splits) {
  return {batch_heads * one_head.tiles * splits, forecast_of(one_head, splits).longest};
}

// When the last work tile ends, if each worker takes the next as it becomes free.
inline float end_of(WorkTiles first, WorkTiles last, int32_t workers) {
  const int64_t late = first.count % workers;
  const int64_t waves = first.count / workers;
  float early_end = static_cast<float>(waves) * first.steps;
  float late_end = late > 0 ? early_end + first.steps : 0;
  for (int64_t left = last.count; left > 0;) {
    const bool early = late == 0 || early_end <= late_end;
    (early ? early_end : late_end) += last.steps;
    left -= early ? workers - late : late;
  }
  return greater(early_end, late_end);
}

}  // namespace detail

inline UniformRuns plan_with_last_wave(const Problem& problem, const Tiling& tiling,
                                       const Machine& machine) {
  constexpr int32_t kFewestSteps = 12;  // shorter work tiles gain less than a combine costs
  constexpr int32_t kMostWaves = 16;    // after more, the last one hardly counts
  const Run whole = plan_uniform(problem, tiling, machine);
  UniformRuns best{whole, {{}, whole.counts(tiling), 0}};

  Load one_head = load_of(whole.sequence, tiling);
  one_head.tiles /= tiling.head_groups;
  const int64_t batch_heads = whole.batch_heads(tiling);
  const int64_t tiles = batch_heads * one_head.tiles;
  if (!splits_follow_batch(problem) || !is_even(one_head) || one_head.mean_steps < kFewestSteps ||
      tiles == 0 || tiles > int64_t{kMostWaves} * machine.workers)
    return best;

  float soonest = detail::end_of(detail::work_tiles_of(one_head, batch_heads, whole.splits), {},
                                 machine.workers) +
                  (whole.splits > 1 ? machine.combine_steps : 0);
  soonest *= kWorthwhile;
  const auto consider = [&](int32_t first_splits, int32_t last_splits) {
    const int64_t in_whole_waves = tiles * first_splits / machine.workers * machine.workers;
    const int64_t first_heads = in_whole_waves / (one_head.tiles * first_splits);
    if (first_heads == 0 || first_heads == batch_heads || one_head.mean_steps < 2 * last_splits)
      return;
    const detail::WorkTiles last =
        detail::work_tiles_of(one_head, batch_heads - first_heads, last_splits);
    if (last.count > int64_t{kMaxWaves} * machine.workers) return;
    const float end = detail::end_of(detail::work_tiles_of(one_head, first_heads, first_splits),
                                     last, machine.workers) +
                      machine.combine_steps;
    if (end >= soonest) return;
    soonest = end;
    best = {whole.slice(tiling, 0, first_heads, first_splits),
            whole.slice(tiling, first_heads, batch_heads, last_splits)};
    best.last_wave.before = best.full_waves.counts(tiling);
  };
  // With less than a wave of tiles, the first ones are split too, just enough to fill one.
  const auto first_splits = static_cast<int32_t>(ceil_div<int64_t>(machine.workers, tiles));
  for (const int32_t finer : {2, 3, 4, 6, 8, 12, 16})
    if (first_splits * finer <= kMaxSplits) consider(first_splits, first_splits * finer);
  return best;
}

}  // namespace rapt::core
