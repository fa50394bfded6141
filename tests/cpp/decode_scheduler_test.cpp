// Walks every CTA's work ranges under stream-K and fixed split-KV, and counts what each tile gets.
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "core_problems.hpp"
#include "cuda/scheduler/fixed_split.hpp"
#include "cuda/scheduler/stream_k.hpp"

namespace rapt::cuda {
namespace {

using namespace core;
using namespace core::test;

template <uint32_t TileCost = 0>
std::vector<WorkRange> ranges_of(const Problem& problem, const Tiling& tiling,
                                 const CtaGroups& groups, uint32_t cta) {
  using Cursor = StreamKCursor<TileCost>;
  uint32_t total = 0;
  for (const Sequence& sequence : sequences_of(problem))
    total += Cursor::blocks_of(sequence, tiling, groups).count;
  Cursor cursor;
  cursor.sequence = find_sequence(problem, 0, {});
  cursor.blocks = Cursor::blocks_of(cursor.sequence, tiling, groups);
  cursor.start(total, groups, cta);
  std::vector<WorkRange> ranges;
  while (!cursor.done()) {
    cursor.seek(problem, tiling, groups);
    WorkRange range;
    range.work.sequence = cursor.sequence;
    if (cursor.take(problem, tiling, groups, cta, range)) ranges.push_back(range);
  }
  return ranges;
}

// A tile of query rows: its sequence, first head and first query.
using TileName = std::tuple<int32_t, int32_t, int32_t>;

void expect_whole_and_in_order(const std::vector<WorkRange>& splits, Range wanted,
                               const Tiling& tiling) {
  std::vector<int32_t> covered;
  for (int32_t split = 0; const WorkRange& range : splits) {
    EXPECT_EQ(range.work.splits, std::ssize(splits));
    EXPECT_EQ(range.split, split);
    EXPECT_EQ(range.first_cta, splits[0].first_cta);
    EXPECT_EQ(range.work.first_partial, splits[0].first_slot + split * tiling.rows());
    for (int32_t tile = range.work.key_tiles.begin; tile < range.work.key_tiles.end; ++tile)
      covered.push_back(tile);
    ++split;
  }
  std::vector<int32_t> expected(wanted.size());
  std::iota(expected.begin(), expected.end(), wanted.begin);
  EXPECT_EQ(covered, expected);
}

// A cluster's CTAs have the same work range, but for their own keys and counters.
void join(WorkRange& whole, const WorkRange& next, uint32_t rank) {
  EXPECT_EQ(next.work.splits, whole.work.splits);
  EXPECT_EQ(next.work.first_partial, whole.work.first_partial);
  EXPECT_TRUE(whole.work.splits == 1 || next.first_cta == int64_t{whole.first_cta} + rank);
  EXPECT_EQ(next.work.key_tiles.begin, whole.work.key_tiles.end);
  whole.work.key_tiles.end = next.work.key_tiles.end;
}

using Tiles = std::map<TileName, std::vector<WorkRange>>;

void add(Tiles& tiles, const WorkRange& range, uint32_t rank) {
  const WorkTile& work = range.work;
  auto& splits = tiles[{work.sequence.index, work.first_head, work.queries.begin}];
  rank == 0 ? splits.push_back(range) : join(splits.back(), range, rank);
}

struct Decode {
  Problem problem;
  Tiling tiling;
  CtaGroups groups;
};

Decode random_decode(Random& random) {
  Problem problem = random_problem(random, 6, 200);
  problem.kv_heads *= random.pick({1, 4});
  problem.q_heads = problem.kv_heads * random.pick({1, 3, 8});
  const Tiling tiling = make_decode_tiling(problem, random.between(1, 6), random.pick({4, 16}), 8);
  CtaGroups groups = form_cluster_groups(tiling, problem.batch, 200, random.between(1, 2), 264);
  if (groups.count == 0 || random.between(0, 1) == 0)
    groups = form_groups(tiling, problem.batch, 25, random.pick({1, 3, 16, 264}));
  return {problem, tiling, groups};
}

// Returns how many output tiles are split.
int64_t expect_each_tile_once(const Decode& decode, const Tiles& tiles) {
  const auto& [problem, tiling, groups] = decode;
  size_t expected_tiles = 0;
  std::set<int64_t> slots;
  std::set<int32_t> counters;
  for (const Sequence& sequence : sequences_of(problem))
    for (int32_t tile = 0; tile < tiling.query_tiles(sequence) * tiling.head_groups; ++tile) {
      const WorkTile whole = make_work(problem, tiling, sequence, tile / tiling.head_groups,
                                       tile % tiling.head_groups);
      const auto& splits = tiles.at({sequence.index, whole.first_head, whole.queries.begin});
      expect_whole_and_in_order(splits, whole.key_tiles, tiling);
      ++expected_tiles;
      if (splits.size() == 1) continue;
      EXPECT_TRUE(counters.insert(splits[0].first_cta).second);
      EXPECT_LT(splits[0].first_cta, groups.ctas());
      for (const WorkRange& range : splits) {
        EXPECT_TRUE(slots.insert(range.work.first_partial).second);
        EXPECT_LE(range.work.first_partial + tiling.rows(), partial_slots(tiling, groups));
      }
    }
  EXPECT_EQ(tiles.size(), expected_tiles);
  return std::ssize(counters);
}

TEST(StreamK, CoversEachKeyTileOnceWithSlotsAndCountersOfItsOwn) {
  int64_t split_tiles = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Decode decode = random_decode(random);
    const auto& [problem, tiling, groups] = decode;
    Tiles tiles;
    for (uint32_t cta = 0; cta < groups.ctas(); ++cta)
      for (const WorkRange& range : ranges_of(problem, tiling, groups, cta))
        add(tiles, range, groups.rank_of(cta));
    split_tiles += expect_each_tile_once(decode, tiles);
  }
  EXPECT_GT(split_tiles, 1000);
}

TEST(StreamK, DoesSoWithACostForEachTileAndAlongKeyLists) {
  int64_t split_tiles = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Decode decode = random_decode(random);
    auto& [problem, tiling, groups] = decode;
    if (seed % 2 == 0) tiling.listed_keys = random.between(0, 100);
    groups = form_groups(tiling, problem.batch, 25, random.pick({1, 3, 16, 66}));
    groups.output_tiles = problem.batch;
    Tiles tiles;
    for (uint32_t cta = 0; cta < groups.ctas(); ++cta)
      for (const WorkRange& range : ranges_of<2>(problem, tiling, groups, cta))
        add(tiles, range, 0);
    split_tiles += expect_each_tile_once(decode, tiles);
  }
  EXPECT_GT(split_tiles, 1000);
}

TEST(StreamK, SplitsNoTileWhereEachWorkerHasTheSameNumber) {
  for (const uint32_t tiles_each : {1, 2, 3})
    for (uint32_t per_tile = 1; per_tile < 9; ++per_tile) {
      const CtaGroups groups{256};
      StreamKCursor<> cursor;
      cursor.start(groups.count * tiles_each * per_tile, groups, 0);
      EXPECT_EQ(cursor.blocks_per_group % per_tile, 0U)
          << "the host gives such a call no workspace";
    }
}

TEST(FixedSplit, CoversEachKeyTileOnceWithSlotsAndCountersOfItsOwn) {
  int64_t split_tiles = 0;
  for (uint64_t seed = 0; seed < 8000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Decode decode = random_decode(random);
    const auto& [problem, tiling, groups] = decode;
    const FixedSplit fixed = make_fixed_split(problem, tiling, groups, random.between(0, 3));
    if (problem.queries.storage != Storage::dense || fixed.groups_per_tile == 0) continue;
    const std::vector<Sequence> sequences = sequences_of(problem);
    Tiles tiles;
    for (uint32_t cta = 0; cta < groups.ctas(); ++cta) {
      const FixedSplitPlace place(fixed, groups, cta);
      WorkRange range;
      if (place.find_range(problem, tiling, fixed, groups, sequences.at(place.sequence()), range))
        add(tiles, range, groups.rank_of(cta));
    }
    split_tiles += expect_each_tile_once(decode, tiles);
  }
  EXPECT_GT(split_tiles, 300);
}

TEST(FixedSplit, SuitsOnlyShortOrEvenTiles) {
  const CtaGroups groups{32};
  const FixedSplit fixed{.groups_per_tile = 4,
                         .output_tiles = 8,
                         .query_tiles = 1,
                         .sequence_tiles = 1,
                         .split_cost = 3};
  EXPECT_TRUE(fixed.suits(groups, 1000, 8 * 950));
  EXPECT_TRUE(fixed.suits(groups, 10, 17));
  EXPECT_FALSE(fixed.suits(groups, 1000, 8 * 500));
}

}  // namespace
}  // namespace rapt::cuda
