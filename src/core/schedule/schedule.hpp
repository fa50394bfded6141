// The planned schedule: a numbered list of a call's work tiles, which workers (CPU threads or CTAs)
// take from the front. The list is never stored. A work tile is computed from its index.
#pragma once

#include "core/schedule/splits.hpp"

namespace rapt::core {

inline constexpr float kCpuCombineSteps = 2;

struct Machine {
  int32_t workers = 1;
  int64_t cache_bytes = 0;                 // how much K and V may be in use at a time
  float combine_steps = kCpuCombineSteps;  // how long a combine takes, in key tiles
};

// What some sequences add to a schedule.
struct Counts {
  int64_t work_tiles = 0;
  int64_t split_rows = 0;  // rows (query and head) whose splits must be combined
  int64_t partials = 0;    // those rows times their splits

  RAPT_SHARED Counts operator+(const Counts& other) const {
    return {work_tiles + other.work_tiles, split_rows + other.split_rows,
            partials + other.partials};
  }
};

// The work tiles of `copies` consecutive sequences of one shape: a whole uniform batch, or one
// sequence. A batch-head is one head group of one of them. Batch-heads are taken an L2 swizzle
// group at a time, so that their K and V stay in the cache. Each group goes from its last query
// tile, which is the longest under a causal mask, to its first.
struct Run {
  Sequence sequence;
  Counts before;  // of the runs that precede this one
  int32_t copies = 1;
  int32_t splits = 1;
  int32_t swizzle_group = 1;  // in batch-heads
  int32_t first_batch_head = 0;
  int64_t batch_heads_elsewhere = 0;  // of these copies, in another run; wide, to leave no padding

  RAPT_SHARED int64_t batch_heads(const Tiling& tiling) const {
    return int64_t{copies} * tiling.head_groups - batch_heads_elsewhere;
  }

  // Some batch-heads of a whole run, with another number of splits.
  [[nodiscard]] Run slice(const Tiling& tiling, int64_t begin, int64_t end,
                          int32_t new_splits) const {
    Run run = *this;
    run.splits = new_splits;
    run.first_batch_head = static_cast<int32_t>(begin);
    run.batch_heads_elsewhere = batch_heads(tiling) - (end - begin);
    return run;
  }

  // Only queries that can see keys are split; tiles of padding are written directly.
  RAPT_SHARED int32_t split_queries() const { return splits > 1 ? sequence.queries : 0; }

  RAPT_SHARED Counts counts(const Tiling& tiling) const {
    const int64_t rows = batch_heads(tiling) * tiling.heads * split_queries();
    return {batch_heads(tiling) * tiling.query_tiles(sequence) * splits, rows, rows * splits};
  }

  // Partial results lie by batch-head, split, query and head, so a work tile's rows are adjacent.
  RAPT_SHARED int64_t split_stride(const Tiling& tiling) const {
    return int64_t{split_queries()} * tiling.heads;
  }
  RAPT_SHARED int64_t first_partial(const Tiling& tiling, int64_t batch_head, int32_t split) const {
    return before.partials + (batch_head * splits + split) * split_stride(tiling);
  }
};

// The schedule of a batch of equal lengths on a GPU. The last wave has splits of its own, against
// wave quantisation, and may be empty.
struct UniformRuns {
  Run full_waves;
  Run last_wave;
};

// Of K and V, for one KV head.
RAPT_SHARED int32_t bytes_of_key(const Problem& problem) {
  return (problem.qk_dim + problem.v_dim) * bytes_of(problem.k.element);
}

RAPT_SHARED Run make_run(const Problem& problem, const Tiling& tiling, const Machine& machine,
                         const Sequence& sequence, int32_t copies, int32_t splits) {
  const int64_t kv_head_bytes = int64_t{greater(sequence.keys.size(), 1)} * bytes_of_key(problem);
  const int64_t fitting =
      greater<int64_t>(machine.cache_bytes / greater<int64_t>(kv_head_bytes, 1), 1) *
      ceil_div(problem.group(), tiling.heads);
  const int64_t batch_heads = int64_t{copies} * tiling.head_groups;
  const int64_t even = ceil_div(batch_heads, ceil_div(batch_heads, fitting));
  return {sequence, {}, copies, splits, static_cast<int32_t>(lesser<int64_t>(even, INT32_MAX))};
}

// Makes `work`, which holds the run's sequence, work tile `index` of the schedule. Index is wide
// enough to count the run's work tiles.
template <class Index>
RAPT_SHARED void place_work(const Problem& problem, const Tiling& tiling, const Run& run,
                            int64_t index, WorkTile& work) {
  const auto within = static_cast<Index>(index - run.before.work_tiles);
  const auto batch_heads = static_cast<Index>(run.batch_heads(tiling));
  const auto tiles = static_cast<Index>(tiling.query_tiles(run.sequence));
  const auto splits = static_cast<Index>(run.splits);
  const auto group_size = static_cast<Index>(run.swizzle_group);
  const Index group_begin = within / (group_size * tiles * splits) * group_size;
  const Index width = lesser<Index>(group_size, batch_heads - group_begin);
  const Index in_group = within - group_begin * tiles * splits;
  const Index batch_head = group_begin + in_group % width;
  const auto split = static_cast<int32_t>(in_group / width % splits);
  const auto tile = static_cast<int32_t>(tiles - 1 - in_group / width / splits);

  const Index in_batch = run.first_batch_head + batch_head;
  set_tile(problem, tiling, tile, static_cast<int32_t>(in_batch % tiling.head_groups), work);
  work.sequence.index += static_cast<int32_t>(in_batch / tiling.head_groups);
  if (run.splits > 1) {
    work.key_tiles = part_of(work.key_tiles, split, run.splits);
    work.splits = run.splits;
    work.first_partial =
        run.first_partial(tiling, batch_head, split) + int64_t{work.queries.begin} * tiling.heads;
    // Split 0 alone writes the padding's zeros.
    if (split > 0)
      work.queries.end = clamp(run.sequence.queries, work.queries.begin, work.queries.end);
  }
}

template <class Index = int64_t>
RAPT_SHARED WorkTile find_work(const Problem& problem, const Tiling& tiling, const Run& run,
                               int64_t index) {
  WorkTile work;
  work.sequence = run.sequence;
  place_work<Index>(problem, tiling, run, index, work);
  return work;
}

// Whether a query's result in this work tile goes to a partial slot, and not to the output.
RAPT_SHARED bool is_partial(const WorkTile& work, int32_t query) {
  return work.splits > 1 && query < work.sequence.queries;
}

// A row whose partials are in slots first_partial + split * split_stride.
struct SplitRow {
  Sequence sequence;
  int32_t head = 0;
  int32_t query = 0;
  int32_t splits = 0;
  int64_t first_partial = 0;
  int64_t split_stride = 0;
};

// Split row number `row` of the schedule, which lies in `run`.
template <class Index = int64_t>
RAPT_SHARED SplitRow find_split_row(const Tiling& tiling, const Run& run, int64_t row) {
  const auto stride = static_cast<Index>(run.split_stride(tiling));
  const auto within = static_cast<Index>(row - run.before.split_rows);
  const Index batch_head = within / stride;
  const Index in_split = within - batch_head * stride;
  const Index in_batch = run.first_batch_head + batch_head;
  SplitRow found{
      run.sequence,
      static_cast<int32_t>(in_batch % tiling.head_groups * tiling.heads + in_split % tiling.heads),
      static_cast<int32_t>(in_split / tiling.heads),
      run.splits,
      run.first_partial(tiling, batch_head, 0) + in_split,
      stride};
  found.sequence.index += static_cast<int32_t>(in_batch / tiling.head_groups);
  return found;
}

// The run that holds number `index` of what `counter` counts.
RAPT_SHARED const Run& find_run(const Run* runs, int32_t count, int64_t Counts::*counter,
                                int64_t index) {
  int32_t low = 0;
  for (int32_t high = count; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    (runs[middle].before.*counter <= index ? low : high) = middle;
  }
  return runs[low];
}

// Forecasts are rough, so more splits must promise at most this fraction of the time.
inline constexpr float kWorthwhile = 0.97F;

// One Forecast for each number of waves.
struct Forecasts {
  Forecast by_waves[kMaxWaves + 1];  // NOLINT(modernize-avoid-c-arrays): std::array is host-only

  RAPT_SHARED Forecasts operator+(const Forecasts& other) const {
    Forecasts sum;
    for (int32_t waves = 0; waves <= kMaxWaves; ++waves)
      sum.by_waves[waves] = by_waves[waves] + other.by_waves[waves];
    return sum;
  }

  // The `work_tiles` to give to splits_of.
  RAPT_SHARED int64_t best_work_tiles(int32_t workers,
                                      float combine_steps = kCpuCombineSteps) const {
    int32_t best = 0;
    float soonest = by_waves[0].time(workers, combine_steps);
    for (int32_t waves = 1; waves <= kMaxWaves; ++waves) {
      const float time = by_waves[waves].time(workers, combine_steps);
      if (time < kWorthwhile * soonest) best = waves, soonest = time;
    }
    return int64_t{best} * workers;
  }
};

RAPT_SHARED Forecasts forecasts_of(const Load& load, int64_t batch_steps, int32_t workers) {
  Forecasts forecasts;
  for (int32_t waves = 0; waves <= kMaxWaves; ++waves)
    forecasts.by_waves[waves] =
        forecast_of(load, proportional_splits(load, batch_steps, int64_t{waves} * workers));
  return forecasts;
}

// The whole schedule of a uniform problem.
inline Run plan_uniform(const Problem& problem, const Tiling& tiling, const Machine& machine) {
  const Sequence sequence = find_sequence(problem, 0, {});
  Load load = load_of(sequence, tiling);
  load.tiles *= problem.batch;
  const int64_t work_tiles = forecasts_of(load, load.steps(), machine.workers)
                                 .best_work_tiles(machine.workers, machine.combine_steps);
  return make_run(problem, tiling, machine, sequence, problem.batch,
                  splits_of(problem, tiling, sequence, load, load.steps(), work_tiles));
}

}  // namespace rapt::core
