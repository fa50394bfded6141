// The numbered list of a call's work, which workers take from the front.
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
  int64_t split_rows = 0;  // rows (query and head) whose parts must be combined
  int64_t partials = 0;    // those rows times their parts

  RAPT_SHARED Counts operator+(const Counts& other) const {
    return {work_tiles + other.work_tiles, split_rows + other.split_rows,
            partials + other.partials};
  }
};

// `copies` sequences of the same shape with consecutive indices: a whole uniform batch, or one
// sequence. A lane is one head group of one copy. Lanes are taken a section at a time, so that
// their K and V stay in the cache, and each section runs from its last (longest) query tile to its
// first.
struct Run {
  Sequence sequence;
  Counts before;
  int32_t copies = 1;
  int32_t splits = 1;
  int32_t section_lanes = 1;
  int32_t first_lane = 0;
  int64_t lanes_elsewhere = 0;  // of these copies, in another run; wide, to leave no padding

  RAPT_SHARED int64_t lanes(const Tiling& tiling) const {
    return int64_t{copies} * tiling.head_groups - lanes_elsewhere;
  }

  // Some lanes of a whole run, in another number of parts.
  [[nodiscard]] Run part(const Tiling& tiling, int64_t begin, int64_t end, int32_t parts) const {
    Run run = *this;
    run.splits = parts;
    run.first_lane = static_cast<int32_t>(begin);
    run.lanes_elsewhere = lanes(tiling) - (end - begin);
    return run;
  }

  // Only queries that can see keys are split; tiles of padding are written directly.
  RAPT_SHARED int32_t split_queries() const { return splits > 1 ? sequence.queries : 0; }

  RAPT_SHARED Counts counts(const Tiling& tiling) const {
    const int64_t rows = lanes(tiling) * tiling.heads * split_queries();
    return {lanes(tiling) * tiling.query_tiles(sequence) * splits, rows, rows * splits};
  }

  // Partial results lie by lane, part, query and head, so that an item's rows are adjacent.
  RAPT_SHARED int64_t part_stride(const Tiling& tiling) const {
    return int64_t{split_queries()} * tiling.heads;
  }
  RAPT_SHARED int64_t first_partial(const Tiling& tiling, int64_t lane, int32_t part) const {
    return before.partials + (lane * splits + part) * part_stride(tiling);
  }
};

// A uniform problem's runs on a GPU. The tail may have no lanes.
struct HeadAndTail {
  Run head;
  Run tail;
};

RAPT_SHARED Run make_run(const Problem& problem, const Tiling& tiling, const Machine& machine,
                         const Sequence& sequence, int32_t copies, int32_t splits) {
  const int64_t kv_head_bytes = int64_t{greater(sequence.keys.size(), 1)} *
                                (problem.qk_dim + problem.v_dim) * bytes_of(problem.k.element);
  const int64_t fitting =
      greater<int64_t>(machine.cache_bytes / greater<int64_t>(kv_head_bytes, 1), 1) *
      ceil_div(problem.group(), tiling.heads);
  const int64_t lanes = int64_t{copies} * tiling.head_groups;
  const int64_t even = ceil_div(lanes, ceil_div(lanes, fitting));
  return {sequence, {}, copies, splits, static_cast<int32_t>(lesser<int64_t>(even, INT32_MAX))};
}

// Makes `work`, which holds the run's sequence, item number `item` of the schedule. Index is wide
// enough for the run's items.
template <class Index>
RAPT_SHARED void place_work(const Problem& problem, const Tiling& tiling, const Run& run,
                            int64_t item, WorkTile& work) {
  const auto within = static_cast<Index>(item - run.before.work_tiles);
  const auto lanes = static_cast<Index>(run.lanes(tiling));
  const auto tiles = static_cast<Index>(tiling.query_tiles(run.sequence));
  const auto splits = static_cast<Index>(run.splits);
  const auto section = static_cast<Index>(run.section_lanes);
  const Index first_lane = within / (section * tiles * splits) * section;
  const Index width = lesser<Index>(section, lanes - first_lane);
  const Index in_section = within - first_lane * tiles * splits;
  const Index lane = first_lane + in_section % width;
  const auto part = static_cast<int32_t>(in_section / width % splits);
  const auto tile = static_cast<int32_t>(tiles - 1 - in_section / width / splits);

  const Index in_batch = run.first_lane + lane;
  set_tile(problem, tiling, tile, static_cast<int32_t>(in_batch % tiling.head_groups), work);
  work.sequence.index += static_cast<int32_t>(in_batch / tiling.head_groups);
  if (run.splits > 1) {
    work.key_tiles = part_of(work.key_tiles, part, run.splits);
    work.parts = run.splits;
    work.first_partial =
        run.first_partial(tiling, lane, part) + int64_t{work.queries.begin} * tiling.heads;
    // Part 0 alone writes the padding's zeros.
    if (part > 0)
      work.queries.end = clamp(run.sequence.queries, work.queries.begin, work.queries.end);
  }
}

template <class Index = int64_t>
RAPT_SHARED WorkTile find_work(const Problem& problem, const Tiling& tiling, const Run& run,
                               int64_t item) {
  WorkTile work;
  work.sequence = run.sequence;
  place_work<Index>(problem, tiling, run, item, work);
  return work;
}

// Whether a query's result in this work goes to a partial slot, and not to the output.
RAPT_SHARED bool is_partial(const WorkTile& work, int32_t query) {
  return work.parts > 1 && query < work.sequence.queries;
}

// A row whose parts are in slots first_partial + part * part_stride.
struct SplitRow {
  Sequence sequence;
  int32_t head = 0;
  int32_t query = 0;
  int32_t parts = 0;
  int64_t first_partial = 0;
  int64_t part_stride = 0;
};

// Split row number `row` of the schedule, which lies in `run`.
template <class Index = int64_t>
RAPT_SHARED SplitRow find_split_row(const Tiling& tiling, const Run& run, int64_t row) {
  const auto stride = static_cast<Index>(run.part_stride(tiling));
  const auto within = static_cast<Index>(row - run.before.split_rows);
  const Index lane = within / stride;
  const Index in_lane = within - lane * stride;
  const Index in_batch = run.first_lane + lane;
  SplitRow found{
      run.sequence,
      static_cast<int32_t>(in_batch % tiling.head_groups * tiling.heads + in_lane % tiling.heads),
      static_cast<int32_t>(in_lane / tiling.heads),
      run.splits,
      run.first_partial(tiling, lane, 0) + in_lane,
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

// Forecasts are rough, so more parts must promise at most this share of the time.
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

  // The `items` to give to splits_of.
  RAPT_SHARED int64_t best_items(int32_t workers, float combine_steps = kCpuCombineSteps) const {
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
        forecast_of(load, share_of_splits(load, batch_steps, int64_t{waves} * workers));
  return forecasts;
}

// The whole schedule of a uniform problem.
inline Run plan_uniform(const Problem& problem, const Tiling& tiling, const Machine& machine) {
  const Sequence sequence = find_sequence(problem, 0, {});
  Load load = load_of(sequence, tiling);
  load.tiles *= problem.batch;
  const int64_t items = forecasts_of(load, load.steps(), machine.workers)
                            .best_items(machine.workers, machine.combine_steps);
  return make_run(problem, tiling, machine, sequence, problem.batch,
                  splits_of(problem, tiling, sequence, load, load.steps(), items));
}

}  // namespace rapt::core
