// Walks every CTA's work ranges under each of decode's schedulers, and counts what each tile gets.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <vector>

#include "core_problems.hpp"
#include "cuda/scheduler/decode_lengths.hpp"
#include "cuda/scheduler/fixed_split.hpp"
#include "cuda/scheduler/one_range.hpp"
#include "cuda/scheduler/sequence_splits.hpp"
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

void expect_whole_and_in_order(const std::vector<WorkRange>& splits, Range wanted, int32_t rows) {
  std::vector<int32_t> covered;
  for (int32_t split = 0; const WorkRange& range : splits) {
    EXPECT_EQ(range.work.splits, std::ssize(splits));
    EXPECT_EQ(range.split, split);
    EXPECT_EQ(range.first_cta, splits[0].first_cta);
    EXPECT_EQ(range.work.first_partial, splits[0].first_slot + split * rows);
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

// Where a scheduler may keep the partial results of split tiles.
struct Workspace {
  int64_t slots;
  int64_t counters;
  bool by_sequence = false;  // a split then has slots only for the rows that exist
};

// Returns how many output tiles are split.
int64_t expect_each_tile_once(const Decode& decode, const Tiles& tiles, const Workspace& room) {
  const auto& [problem, tiling, groups] = decode;
  size_t expected_tiles = 0;
  std::set<int64_t> slots;
  std::set<int32_t> counters;
  for (const Sequence& sequence : sequences_of(problem))
    for (int32_t tile = 0; tile < tiling.query_tiles(sequence) * tiling.head_groups; ++tile) {
      const WorkTile whole = make_work(problem, tiling, sequence, tile / tiling.head_groups,
                                       tile % tiling.head_groups);
      const auto& splits = tiles.at({sequence.index, whole.first_head, whole.queries.begin});
      const int32_t rows =
          room.by_sequence ? SequenceSplits::slots_of_split(tiling, whole) : tiling.rows();
      expect_whole_and_in_order(splits, whole.key_tiles, rows);
      ++expected_tiles;
      if (splits.size() == 1) continue;
      EXPECT_TRUE(counters.insert(splits[0].first_cta).second);
      EXPECT_LT(splits[0].first_cta, room.counters);
      for (int64_t slot = 0; slot < std::ssize(splits) * rows; ++slot)
        EXPECT_TRUE(slots.insert(splits[0].first_slot + slot).second);
      EXPECT_LT(*slots.rbegin(), room.slots);
    }
  EXPECT_EQ(tiles.size(), expected_tiles);
  return std::ssize(counters);
}

int64_t expect_each_tile_once(const Decode& decode, const Tiles& tiles) {
  return expect_each_tile_once(decode, tiles,
                               {partial_slots(decode.tiling, decode.groups), decode.groups.ctas()});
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
    const std::vector<Sequence> sequences = sequences_of(problem);
    if (fixed.groups_per_tile == 0 ||
        std::ranges::max(sequences, {}, &Sequence::rows).rows > tiling.tokens)
      continue;
    Tiles tiles;
    std::vector<uint32_t> ends{0};
    for (const Sequence& sequence : sequences)
      ends.push_back(ends.back() + StreamKCursor<>::blocks_of(sequence, tiling, groups).count);
    for (uint32_t cta = 0; cta < groups.ctas(); ++cta)
      for (const Sequence& sequence : sequences) {
        const uint32_t index = sequence.index;
        const uint32_t group = groups.group_of(cta);
        const FixedSplitPlace place =
            seed % 2 == 0
                ? fixed.equal_place(group)
                : fixed.proportional_place(group, index, ends[index], ends[index + 1], ends.back());
        WorkRange range;
        if (place.sequence == index && place.split < place.groups &&
            fixed.find_range(problem, tiling, groups, cta, place, sequence, range))
          add(tiles, range, groups.rank_of(cta));
      }
    split_tiles += expect_each_tile_once(decode, tiles);
  }
  EXPECT_GT(split_tiles, 300);
}

TEST(FixedSplit, IsEqualForEvenTilesProportionalForShortOnesAndOtherwiseNotUsed) {
  using enum FixedSplit::Rule;
  const CtaGroups groups{32};
  const FixedSplit fixed{.groups_per_tile = 4,
                         .output_tiles = 8,
                         .sequence_tiles = 1,
                         .spare_groups = 24,
                         .split_cost = 3};
  EXPECT_EQ(fixed.rule_for(groups, 1000, 8 * 950), equal);
  EXPECT_EQ(fixed.rule_for(groups, 24, 72), proportional);
  EXPECT_EQ(fixed.rule_for(groups, 1000, 8 * 500), none);
}

Problem common_decode(int32_t batch) {
  Problem problem;
  problem.batch = batch;
  problem.q_heads = 32;
  problem.kv_heads = 8;
  problem.qk_dim = problem.v_dim = 128;
  problem.queries.capacity = 1;
  return problem;
}

// Also checks that each tile's counter expects as many CTAs as have its splits.
Tiles tiles_by_sequence(const Decode& decode, const SequenceSplits& splits) {
  const auto& [problem, tiling, groups] = decode;
  std::vector<StreamKCursor<>> line;
  uint32_t total = 0;
  for (const Sequence& sequence : sequences_of(problem)) {
    const KvBlocks blocks = StreamKCursor<>::blocks_of(sequence, tiling, groups);
    line.push_back({sequence, {}, splits.in_line(sequence, blocks, tiling, groups), total});
    total += line.back().blocks.count;
  }
  Tiles tiles;
  std::map<int32_t, std::vector<uint32_t>> expected_by_counter;
  for (uint32_t cta = 0; cta < groups.ctas(); ++cta)
    for (StreamKCursor<> cursor : line) {
      cursor.start(total, groups, cta);
      cursor.block = greater(cursor.block, cursor.sequence_begin);
      while (!cursor.done() && cursor.block - cursor.sequence_begin < cursor.blocks.count) {
        WorkRange range;
        FurtherSplits further;
        if (!splits.take(problem, tiling, groups, cta, cursor, range, further)) continue;
        if (range.work.splits > 1) expected_by_counter[range.first_cta].push_back(further.groups);
        for (add(tiles, range, 0); further.count > 0; add(tiles, range, 0))
          further.take(tiling, range);
      }
    }
  for (const auto& [counter, expected] : expected_by_counter)
    EXPECT_EQ(std::ranges::count(expected, expected.size()), std::ssize(expected)) << counter;
  return tiles;
}

TEST(SequenceSplits, CoverEachKeyTileOnceWithSlotsAndCountersOfTheirOwn) {
  int64_t split_tiles = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Decode decode = random_decode(random);
    auto& [problem, tiling, groups] = decode;
    groups = {random.pick({1U, 3U, 33U}), member_bits_for(tiling, 264)};
    problem.num_splits = random.pick({2, 5, 300});
    if (random.chance(50)) problem.served.most = random.between(1, 4);
    SequenceSplits splits = make_sequence_splits(problem, tiling);
    splits.tile_cost = random.pick({0U, 3U});
    const int64_t queries = splits.queries_with_slots(problem);
    split_tiles += expect_each_tile_once(
        decode, tiles_by_sequence(decode, splits),
        {queries * problem.q_heads * splits.most, queries * tiling.head_groups, true});
  }
  EXPECT_GT(split_tiles, 1000);
}

TEST(SequenceSplits, FollowNeitherTheBatchNorTheCapacityUnderBatchInvariant) {
  Problem alone = common_decode(1);
  alone.batch_invariant = true;
  Problem crowd = alone;
  crowd.batch = 300;
  crowd.queries = {Storage::packed, 4000, {}, {}};
  crowd.keys.capacity = kMaxTokens;
  const SequenceSplits in_crowd = make_sequence_splits(crowd, make_decode_tiling(crowd, 4, 64, 64));
  for (const uint32_t blocks : {1, 4, 5, 64, 1000, 1 << 20}) {
    alone.keys.capacity = 64 * int64_t{blocks};
    const SequenceSplits own = make_sequence_splits(alone, make_decode_tiling(alone, 1, 64, 64));
    const uint32_t size = own.blocks_in_split(blocks, 64);
    EXPECT_EQ(size, in_crowd.blocks_in_split(blocks, 64));
    EXPECT_EQ(blocks > size, blocks > 4);
    EXPECT_LE(ceil_div(blocks, size), own.most);
    EXPECT_LE(64 * size, kMostKeysInSplit);
  }
}

TEST(SimpleLengths, GiveWhatFindSequenceGivesOrAreNotValid) {
  int32_t valid_batches = 0;
  for (uint64_t seed = 0; seed < 4000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Problem problem = common_decode(random.between(1, 4));
    int32_t row = 0;
    problem.queries = {Storage::dense, random.between(1, 4), {}, {}};
    if (random.chance(70))
      problem.queries = {Storage::packed, 10, {}, random.integers(problem.batch + 1, [&] {
                           return row += random.between(-1, 4);
                         })};
    problem.keys = {Storage::dense,
                    12,
                    random.integers(problem.batch, [&] { return random.between(-1, 13); }),
                    {}};
    problem.left = random.pick<int64_t>({0, 3, kMaxTokens, kOpenWindow});
    problem.right = random.pick<int64_t>({0, 1, kMaxTokens, kOpenWindow});
    if (random.chance(30)) problem.served.most = 2;
    const Tokens& queries = problem.queries;
    std::vector<SimpleLengths> read;
    read.reserve(problem.batch);
    for (int32_t index = 0; index < problem.batch; ++index)
      read.push_back(
          {static_cast<uint32_t>(queries.offsets ? queries.offsets[index] : 0),
           static_cast<uint32_t>(queries.offsets ? queries.offsets[index + 1] : queries.capacity),
           static_cast<uint32_t>(problem.keys.lens[index])});
    const std::vector<Sequence> sequences = sequences_of(problem);
    const bool valid =
        std::ranges::all_of(read, [&](auto each) { return each.are_valid(problem); });
    ASSERT_EQ(valid, std::ranges::none_of(sequences, &Sequence::invalid));
    if (!valid) continue;
    ++valid_batches;
    for (const Sequence& want : sequences) {
      const Sequence got = read[want.index].as_sequence(problem, want.index);
      const auto fields = [](const Sequence& each) {
        return std::tuple{each.first_query_row, each.q_offset,   each.rows,
                          each.queries,         each.keys.begin, each.keys.end};
      };
      ASSERT_EQ(fields(got), fields(want));
      for (int32_t query = 0; query < want.rows; ++query)
        for (int32_t key = 0; key < 14; ++key)
          ASSERT_EQ(got.seen_by(query).contains(key), want.seen_by(query).contains(key));
    }
  }
  EXPECT_GT(valid_batches, 1000);
}

TEST(OneRange, SharesCoverTheWholeInOrderAndNearlyEqually) {
  for (const uint32_t whole : {0, 1, 7, 33, 1000, (1 << 25) - 1})
    for (uint32_t parts = 1; parts <= 70; ++parts) {
      EXPECT_EQ(share_of(whole, 0, parts), 0U);
      EXPECT_EQ(share_of(whole, parts, parts), whole);
      for (uint32_t part = 0; part < parts; ++part) {
        const int64_t size =
            int64_t{share_of(whole, part + 1, parts)} - share_of(whole, part, parts);
        ASSERT_GE(size, 0);
        const auto share = whole / parts;
        ASSERT_NEAR(size, share, whole > 1000 ? 8 : 1);
      }
    }
}

TEST(OneRange, ASmallDivisorIsExactUpToItsLimit) {
  for (const uint32_t divisor : {1, 2, 3, 7, 12, 64, 1000, 46000})
    for (uint32_t back = 0; back < 3000; ++back) {
      const uint32_t dividend = INT32_MAX / divisor - back;
      ASSERT_EQ(SmallDivisor(divisor).quotient(dividend), dividend / divisor);
      ASSERT_EQ(SmallDivisor(divisor).quotient(back), back / divisor);
    }
}

TEST(OneRange, EverySplitHasAStepAndAShortCacheHasFourInEach) {
  for (const uint32_t warps : {4, 8})
    for (uint32_t steps = 0; steps < 5000; ++steps) {
      const uint32_t splits = useful_splits(steps, warps);
      ASSERT_LE(splits, std::max(steps, 1U));
      ASSERT_GE(splits, useful_splits(steps - (steps > 0 ? 1 : 0), warps));
      if (steps <= 64) {
        ASSERT_EQ(splits, steps <= 8 ? 1 : ceil_div(steps, 4U));
      }
    }
}

TEST(OneRange, TakesShortAndEvenCallsButNoLongRaggedBatch) {
  const int64_t length = 0;
  const auto warps = [&](int32_t batch, int64_t keys, bool ragged) {
    Problem problem = common_decode(batch);
    problem.keys = {Storage::dense, keys, {ragged ? &length : nullptr}, {}};
    return choose_one_range_grid(problem, 132).warps;
  };
  EXPECT_EQ(warps(1, 8192, true), 8);
  EXPECT_EQ(warps(32, 1000, false), 4);
  EXPECT_EQ(warps(2000, 16, true), 1);
  EXPECT_EQ(warps(32, 8192, true), 0);
  EXPECT_EQ(warps(36, 32768, false), 0) << "its second wave would be nearly empty";
}

TEST(OneRange, HasAGroupForEveryQueryTileThatAPackedStepCouldHold) {
  const int64_t length = 0;
  int32_t taken = 0;
  for (uint64_t seed = 0; seed < 4000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Problem problem = common_decode(random.between(1, 40));
    problem.q_heads = problem.kv_heads * random.pick({1, 4, 5, 16});
    problem.keys = {Storage::dense, random.pick({0, 100, 1000, 100000}), {&length}, {}};
    std::vector<int32_t> queries(problem.batch);
    for (int32_t& each : queries) each = random.pick({0, 0, 1, 1, 1, 1, 5});
    problem.queries = {Storage::packed, std::reduce(queries.begin(), queries.end()), {}, {&length}};
    if (random.chance(50)) problem.served.most = random.between(1, 6);
    const OneRangeGrid grid = choose_one_range_grid(problem, 132);
    if (grid.warps == 0) continue;
    ++taken;
    int64_t tiles = 0;
    for (const int32_t each : queries)
      if (problem.served.contains(each))
        tiles += ceil_div(each, make_one_range_tiling(problem, grid.warps).tokens);
    if (grid.proportional)
      EXPECT_GE(grid.groups, tiles);
    else
      EXPECT_EQ(grid.groups, problem.queries.capacity * grid.groups_per_unit.value);
  }
  EXPECT_GT(taken, 1000);
}

}  // namespace
}  // namespace rapt::cuda
