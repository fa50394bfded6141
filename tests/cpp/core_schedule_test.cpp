// Walks whole schedules tile by tile, and counts what each row gets.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "core_problems.hpp"
#include "cuda/scheduler/wave_quantization.hpp"

namespace rapt::core::test {
namespace {

struct Schedule {
  Problem problem;
  Tiling tiling;
  Machine machine;
  std::vector<Run> runs;
  Counts total;

  [[nodiscard]] const Run& run_of(int64_t Counts::*counter, int64_t index) const {
    return find_run(runs.data(), static_cast<int32_t>(runs.size()), counter, index);
  }
};

// The steps that each device's planner takes.
Schedule plan(const Problem& problem, const Tiling& tiling, const Machine& machine) {
  Schedule schedule{problem, tiling, machine, {}, {}};
  if (kEqualLengths.serves(problem)) {
    schedule.runs = {plan_uniform(problem, tiling, machine)};
    schedule.total = schedule.runs[0].counts(tiling);
    return schedule;
  }
  const std::vector<Sequence> sequences = sequences_of(problem);
  int64_t steps = 0;
  for (const Sequence& sequence : sequences) steps += load_of(sequence, tiling).steps();
  Forecasts forecasts;
  for (const Sequence& sequence : sequences)
    forecasts = forecasts + forecasts_of(load_of(sequence, tiling), steps, machine.workers);
  for (const Sequence& sequence : sequences) {
    const int32_t splits = splits_of(problem, tiling, sequence, load_of(sequence, tiling), steps,
                                     forecasts.best_work_tiles(machine.workers));
    Run& run = schedule.runs.emplace_back(make_run(problem, tiling, machine, sequence, 1, splits));
    run.before = schedule.total;
    schedule.total = schedule.total + run.counts(tiling);
  }
  return schedule;
}

Schedule random_schedule(Random& random, int32_t most_queries, int32_t most_keys, int32_t tile) {
  Problem problem = random_problem(random, most_queries, most_keys);
  problem.num_splits = random.pick({0, 0, 0, 1, 2, 3, 7, 1000});
  problem.batch_invariant = random.chance(25);
  const Tiling tiling = make_tiling(problem, random.pick({1, 4, 6, 16}), tile);
  const int32_t workers = random.pick({1, 2, 16, 132});
  return plan(problem, tiling, {workers, random.pick<int64_t>({0, 5000, 20000, 1 << 30})});
}

// What a schedule's work tiles do for one row.
struct Visits {
  int32_t direct_writes = 0;
  std::vector<int64_t> slots;
  std::vector<int32_t> key_tiles;
};
using RowName = std::tuple<int32_t, int32_t, int32_t>;  // sequence, head, query
using Rows = std::map<RowName, Visits>;

void walk_work_tiles(const Schedule& schedule, Rows& rows) {
  const Tiling& tiling = schedule.tiling;
  for (int64_t index = 0; index < schedule.total.work_tiles; ++index) {
    const Run& run = schedule.run_of(&Counts::work_tiles, index);
    const WorkTile work = find_work(schedule.problem, tiling, run, index);
    const WorkTile narrow = find_work<uint32_t>(schedule.problem, tiling, run, index);
    const auto fields = [](const WorkTile& each) {
      return std::tuple(each.sequence.index, each.first_head, each.queries.begin, each.queries.end,
                        each.key_tiles.begin, each.key_tiles.end, each.first_partial);
    };
    ASSERT_EQ(fields(narrow), fields(work));
    ASSERT_LE(work.queries.size(), tiling.tokens);
    for (int32_t row = 0; row < work.queries.size() * tiling.heads; ++row) {
      const int32_t head = work.first_head + row % tiling.heads;
      const int32_t query = work.queries.begin + row / tiling.heads;
      ASSERT_EQ(work.kv_head, head / schedule.problem.group());
      Visits& visits = rows[{work.sequence.index, head, query}];
      if (is_partial(work, query))
        visits.slots.push_back(work.first_partial + row);
      else
        ++visits.direct_writes;
      for (int32_t tile = work.key_tiles.begin; tile < work.key_tiles.end; ++tile)
        visits.key_tiles.push_back(tile);
    }
  }
}

void expect_each_row_and_tile_once(const Schedule& schedule, Rows& rows) {
  const Problem& problem = schedule.problem;
  size_t expected_rows = 0;
  for (const Sequence& sequence : sequences_of(problem)) {
    for (int32_t row = 0; row < sequence.rows * problem.q_heads; ++row, ++expected_rows) {
      const int32_t query = row / problem.q_heads;
      Visits& visits = rows[{sequence.index, row % problem.q_heads, query}];
      ASSERT_EQ(visits.direct_writes, visits.slots.empty() ? 1 : 0);
      std::ranges::sort(visits.key_tiles);
      ASSERT_EQ(std::ranges::adjacent_find(visits.key_tiles), visits.key_tiles.end());
      const Range needed = schedule.tiling.tiles_touching(sequence.seen_by(query));
      for (int32_t tile = needed.begin; tile < needed.end; ++tile)
        ASSERT_TRUE(std::ranges::binary_search(visits.key_tiles, tile));
      for (const int32_t tile : visits.key_tiles)
        ASSERT_TRUE(schedule.tiling.tiles_touching(sequence.keys).contains(tile));
    }
  }
  ASSERT_EQ(rows.size(), expected_rows);
}

void expect_split_rows_own_their_slots(const Schedule& schedule, Rows& rows) {
  std::vector<int32_t> uses(schedule.total.partials);
  for (int64_t index = 0; index < schedule.total.split_rows; ++index) {
    const Run& run = schedule.run_of(&Counts::split_rows, index);
    const SplitRow row = find_split_row(schedule.tiling, run, index);
    std::vector<int64_t> slots;
    for (int32_t split = 0; split < row.splits; ++split) {
      slots.push_back(row.first_partial + split * row.split_stride);
      ++uses.at(slots.back());
    }
    Visits& visits = rows.at({row.sequence.index, row.head, row.query});
    ASSERT_EQ(visits.slots, slots);
    visits.slots.clear();
  }
  ASSERT_EQ(std::ranges::count(uses, 1), schedule.total.partials);
  for (const auto& [name, visits] : rows) ASSERT_TRUE(visits.slots.empty()) << "never combined";
}

TEST(Schedule, CoversEachRowAndVisibleTileOnceWithSlotsOfItsOwn) {
  int32_t split = 0;
  for (int seed = 0; seed < 4000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool long_keys = seed % 4 == 0;
    const Schedule schedule =
        long_keys ? random_schedule(random, 5, 6000, 128) : random_schedule(random, 20, 90, 4);
    Rows rows;
    ASSERT_NO_FATAL_FAILURE(walk_work_tiles(schedule, rows));
    ASSERT_NO_FATAL_FAILURE(expect_each_row_and_tile_once(schedule, rows));
    ASSERT_NO_FATAL_FAILURE(expect_split_rows_own_their_slots(schedule, rows));
    split += schedule.total.partials > 0 ? 1 : 0;
  }
  EXPECT_GT(split, 1000);
}

TEST(Schedule, PartialsFitTheBoundThatSizesTheWorkspace) {
  for (int seed = 0; seed < 100000; ++seed) {
    Random random(seed);
    const int32_t queries = random.pick({1, 16, 600});
    const int32_t keys = random.pick({300, 5000, 200000});
    const Schedule schedule = random_schedule(random, queries, keys, random.pick({16, 128, 176}));
    ASSERT_LE(schedule.total.partials,
              most_partials(schedule.problem, schedule.tiling, schedule.machine.workers))
        << "seed " << seed;
  }
}

Problem chunk_over_cache(int32_t batch, int32_t queries, int32_t keys) {
  Problem problem;
  problem.batch = batch;
  problem.q_heads = 32;
  problem.kv_heads = 8;
  problem.queries.capacity = queries;
  problem.keys.capacity = keys;
  return problem;
}

int32_t splits_on(const Problem& problem, int32_t workers) {
  return plan_uniform(problem, make_tiling(problem, 128, 128), {workers, 0}).splits;
}

TEST(Schedule, SplitsOnlyWhenQueryTilesCannotFillTheMachine) {
  EXPECT_GE(splits_on(chunk_over_cache(1, 128, 30000), 132), 4);
  EXPECT_EQ(splits_on(chunk_over_cache(1, 128, 30000), 2), 1);
  EXPECT_EQ(splits_on(chunk_over_cache(4, 8000, 8000), 132), 1);
  EXPECT_EQ(splits_on(chunk_over_cache(1, 1, 100), 132), 1);
}

TEST(Schedule, BatchInvariantSplitsIgnoreTheBatchAndTheMachine) {
  Problem alone = chunk_over_cache(1, 4, 30000);
  Problem crowd = chunk_over_cache(500, 4, 30000);
  alone.batch_invariant = crowd.batch_invariant = true;
  EXPECT_GT(splits_on(alone, 132), 1);
  EXPECT_EQ(splits_on(alone, 132), splits_on(crowd, 2));
}

Schedule plan_last_wave(const Problem& problem, const Tiling& tiling, int32_t workers) {
  const auto [first, last] = plan_with_last_wave(problem, tiling, {workers, 5000});
  return {problem, tiling, {workers}, {first, last}, last.before + last.counts(tiling)};
}

TEST(Schedule, WithALastWaveCoversEachRowAndVisibleTileOnce) {
  int32_t last_waves = 0;
  int32_t split_full_waves = 0;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Problem problem =
        chunk_over_cache(random.pick({1, 2, 3}), random.pick({1, 3, 5}), random.pick({130, 400}));
    const Schedule schedule = plan_last_wave(problem, make_tiling(problem, random.pick({4, 8}), 4),
                                             random.pick({7, 11, 23, 31, 45}));
    Rows rows;
    ASSERT_NO_FATAL_FAILURE(walk_work_tiles(schedule, rows));
    ASSERT_NO_FATAL_FAILURE(expect_each_row_and_tile_once(schedule, rows));
    ASSERT_NO_FATAL_FAILURE(expect_split_rows_own_their_slots(schedule, rows));
    const bool has_last_wave = schedule.runs[1].batch_heads(schedule.tiling) > 0;
    last_waves += has_last_wave ? 1 : 0;
    split_full_waves += has_last_wave && schedule.runs[0].splits > 1 ? 1 : 0;
  }
  EXPECT_GT(last_waves, 40);
  EXPECT_GT(split_full_waves, 5);
}

TEST(Schedule, OnlyANearlyEmptyLastWaveIsSplit) {
  const auto last_batch_heads = [](int32_t workers) {
    const Problem problem = chunk_over_cache(5, 128, 30000);  // 40 batch-heads of 4 tiles
    const Schedule schedule = plan_last_wave(problem, make_tiling(problem, 128, 128), workers);
    EXPECT_EQ(schedule.runs[0].splits, 1);
    return schedule.runs[1].batch_heads(schedule.tiling);
  };
  EXPECT_EQ(last_batch_heads(76), 2);
  EXPECT_EQ(last_batch_heads(80), 0);
}

}  // namespace
}  // namespace rapt::core::test
