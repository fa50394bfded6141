// Split-KV: into how many splits each sequence's keys are divided.
#pragma once

#include "core/schedule/tiling.hpp"

namespace rapt::core {

inline constexpr int32_t kMaxSplits = 256;

// A sequence's work before splitting, in steps of one key tile.
struct Load {
  int64_t tiles = 0;  // tiles of valid queries times head groups
  int32_t mean_steps = 0;
  int32_t most_steps = 0;

  RAPT_SHARED int64_t steps() const { return tiles * mean_steps; }
};

// Estimated from the first, middle and last tiles: exact enough for causality and windows.
RAPT_SHARED Load load_of(const Sequence& sequence, const Tiling& tiling) {
  const int32_t tiles = ceil_div(sequence.queries, tiling.tokens);
  int32_t total = 0;
  int32_t most = 0;
  for (int32_t sample = 0; sample < 3 && tiles > 0; ++sample) {
    const int32_t tile = sample == 0 ? 0 : (tiles - 1) / sample;
    const Range keys = sequence.seen_by_any(tiling.queries_of(sequence, tile));
    const int32_t steps = tiling.tiles_walked(keys).size();
    total += steps;
    most = greater(most, steps);
  }
  return {int64_t{tiles} * tiling.head_groups, ceil_div(total, 3), most};
}

// The heuristic tries to divide the whole batch into 0 (no split) to kMaxWaves work tiles for each
// worker, and keeps the count that it forecasts to end soonest.
inline constexpr int32_t kMaxWaves = 4;

// Hands out `work_tiles` among the sequences in proportion to their steps. It rounds down, so that
// splitting never makes more work tiles than that.
RAPT_SHARED int32_t proportional_splits(const Load& load, int64_t batch_steps, int64_t work_tiles) {
  const int64_t wanted = load.mean_steps * work_tiles;
  if (wanted < 2 * batch_steps || batch_steps == 0) return 1;
  const int32_t most = clamp(load.mean_steps / 2, 1, kMaxSplits);
  return static_cast<int32_t>(lesser<int64_t>(wanted / batch_steps, most));
}

// Sums over the batch's work tiles, from which its time follows. In steps.
struct Forecast {
  float total = 0;
  float squares = 0;
  float longest = 0;
  float combines = 0;  // 1 if anything is split

  RAPT_SHARED Forecast operator+(const Forecast& other) const {
    return {total + other.total, squares + other.squares, greater(longest, other.longest),
            greater(combines, other.combines)};
  }

  // Assumes that all work tiles have the work-weighted mean size, and run in whole waves.
  RAPT_SHARED float time(int32_t workers, float combine_steps) const {
    if (total == 0) return 0;
    const float typical = squares / total;
    const float waves = ceilf(total / typical / static_cast<float>(workers) - 0.001F);
    return greater(longest, waves * typical) + combines * combine_steps;
  }
};

inline constexpr float kWorkTileSteps = 0.5F;  // starting and finishing a work tile

RAPT_SHARED Forecast forecast_of(const Load& load, int32_t splits) {
  constexpr float kPartialSteps = 1.5F;  // the same, when it writes a partial result
  const float overhead = splits > 1 ? kPartialSteps : kWorkTileSteps;
  const auto work_tiles = static_cast<float>(load.tiles * splits);
  const float steps = static_cast<float>(load.mean_steps) / static_cast<float>(splits) + overhead;
  return {work_tiles * steps, work_tiles * steps * steps,
          static_cast<float>(ceil_div(load.most_steps, splits)) + overhead, splits > 1 ? 1.F : 0.F};
}

// Under batch_invariant the count depends on the sequence alone. Long keys are split, and the more
// queries there are, the fewer splits.
inline constexpr int32_t kInvariantSplitKeys = 1024;
inline constexpr int32_t kInvariantMaxSplits = 16;
inline constexpr int32_t kInvariantQuerySplits = 512;  // the most that queries times splits can be

RAPT_SHARED int32_t invariant_splits(int64_t queries, int64_t keys) {
  const int64_t by_queries = kInvariantQuerySplits / greater<int64_t>(queries, 1);
  return static_cast<int32_t>(
      clamp<int64_t>(lesser(keys / kInvariantSplitKeys, by_queries), 1, kInvariantMaxSplits));
}

// The caller's num_splits, less any splits that could hold no key tile.
RAPT_SHARED int32_t forced_splits(const Problem& problem, int64_t key_tiles) {
  return static_cast<int32_t>(clamp<int64_t>(key_tiles, 1, lesser(problem.num_splits, kMaxSplits)));
}

RAPT_SHARED bool splits_follow_batch(const Problem& problem) {
  return problem.num_splits == 0 && !problem.batch_invariant;
}

// Where they do not follow the batch.
RAPT_SHARED int32_t fixed_splits(const Problem& problem, const Tiling& tiling,
                                 const Sequence& sequence) {
  if (problem.num_splits > 0)
    return forced_splits(problem, tiling.tiles_walked(sequence.keys).size());
  // Lists are padded to the batch's longest, so their length may not decide anything.
  return tiling.listed_keys == kNoKey ? invariant_splits(sequence.queries, sequence.keys.size())
                                      : 1;
}

RAPT_SHARED int32_t splits_of(const Problem& problem, const Tiling& tiling,
                              const Sequence& sequence, const Load& load, int64_t batch_steps,
                              int64_t work_tiles) {
  return splits_follow_batch(problem) ? proportional_splits(load, batch_steps, work_tiles)
                                      : fixed_splits(problem, tiling, sequence);
}

// An upper bound on any sequence's splits, from the shapes alone.
inline int32_t most_splits(const Problem& problem, const Tiling& tiling) {
  const int64_t walked = tiling.listed_keys == kNoKey ? problem.keys.capacity : tiling.listed_keys;
  const int64_t key_tiles = ceil_div<int64_t>(walked, tiling.keys);
  if (problem.num_splits > 0) return forced_splits(problem, key_tiles);
  if (problem.batch_invariant) return invariant_splits(1, problem.keys.capacity);
  return static_cast<int32_t>(clamp<int64_t>(key_tiles / 2, 1, kMaxSplits));
}

// The same for the batch's partial results, which are rows times splits.
inline int64_t most_partials(const Problem& problem, const Tiling& tiling, int32_t workers) {
  const int32_t splits = most_splits(problem, tiling);
  if (splits == 1) return 0;
  const int64_t all = problem.query_capacity() * problem.q_heads * splits;
  if (problem.num_splits > 0) return all;
  if (problem.batch_invariant)
    return lesser(all, int64_t{kInvariantQuerySplits} * problem.batch * problem.q_heads);
  return lesser(all, int64_t{kMaxWaves} * workers * tiling.rows());
}

}  // namespace rapt::core
