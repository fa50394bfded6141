// Key lists and key ranges against their definitions, and the tilings that follow them.
#include <gtest/gtest.h>

#include <array>

#include "core/schedule/splits.hpp"
#include "core_problems.hpp"

namespace rapt::core {
namespace {

using test::Random;

// Mostly from 0 to `most`. The others would land there if they were cut to 32 bits.
int64_t any_entry(Random& random, int32_t most) {
  const int64_t usual = random.between(0, most);
  if (random.chance(70)) return usual;
  return random.pick<int64_t>({-1, INT64_MIN, INT64_MAX, kMaxTokens, usual + (int64_t{1} << 32),
                               usual - (int64_t{1} << 32)});
}

TEST(KeyRanges, NarrowWhatAQuerySees) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Problem problem = test::random_problem(random, 9, 20);
    const bool packed = problem.queries.storage == Storage::packed;
    const Integers bounds =
        random.integers(problem.batch * 9 * 2, [&] { return any_entry(random, 22); });
    problem.ranges = {bounds, packed ? 0 : 9 * 2, 2};
    for (const Sequence& sequence : test::sequences_of(problem)) {
      for (int32_t query = 0; query < sequence.rows; ++query) {
        const int64_t row =
            (packed ? sequence.first_query_row : int64_t{sequence.index} * 9) + query;
        for (int32_t key = -1; key < 22; ++key)
          ASSERT_EQ(seen_by(problem, sequence, query).contains(key),
                    test::sees(problem, sequence.index, query, key) && bounds[2 * row] <= key &&
                        key < bounds[2 * row + 1]);
      }
    }
  }
}

TEST(KeyLists, GiveOnlyAllowedKeysOfTheirEntries) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    KeyLists lists{
        .entries = {}, .length = random.between(0, 6), .keys = random.pick({1, 2, 7, 128})};
    lists.entries = random.integers(8, [&] { return any_entry(random, 9); });
    const Range allowed{random.between(0, 3 * lists.keys), random.between(0, 9 * lists.keys)};
    for (int32_t position = 0; position < 7 * lists.keys; ++position) {
      const int64_t entry = lists.entries[1 + position / lists.keys];
      const bool names = position < lists.length * lists.keys && entry >= 0 && entry <= 9;
      const int64_t key = names ? entry * lists.keys + position % lists.keys : kNoKey;
      ASSERT_EQ(listed_key(lists, 1, position, allowed), allowed.contains(key) ? key : kNoKey);
    }
  }
}

TEST(KeyLists, ReachTheLastKeyOfTheLongestSequence) {
  const std::array<int32_t, 2> entries{kMaxTokens / 128, kMaxTokens / 128 + 1};
  const KeyLists lists{.entries = {entries.data(), 1}, .length = 2, .keys = 128};
  EXPECT_EQ(listed_key(lists, 0, 126, {0, kMaxTokens}), kMaxTokens - 1);
  EXPECT_EQ(listed_key(lists, 0, 127, {0, kMaxTokens}), kNoKey);
  EXPECT_EQ(listed_key(lists, 0, 128, {0, kMaxTokens}), kNoKey);
}

TEST(KeyLists, LieBySequenceHeadAndBlockOfQueries) {
  const KeyLists dense{
      .entries = {}, .sequence_stride = 1000, .head_stride = 100, .list_stride = 10, .rows = 4};
  EXPECT_EQ(list_offset(dense, {.index = 2, .keys = {}}, 3, 7), 2310);
  const KeyLists packed{.entries = {}, .head_stride = 1000, .list_stride = 10};
  EXPECT_EQ(list_offset(packed, {.first_query_row = 20, .index = 2, .keys = {}}, 3, 7), 3270);
}

Problem with_lists(int32_t group, int32_t rows, int32_t length, int32_t keys) {
  static constexpr int32_t kEntry = 0;
  Problem problem;
  problem.kv_heads = 2;
  problem.q_heads = 2 * group;
  problem.lists = {{&kEntry}, 0, 0, 1, length, rows, keys};
  return problem;
}

TEST(Tiling, KeepsEachTileToOneList) {
  for (int32_t group = 1; group <= 130; ++group) {
    for (const int32_t list_rows : {1, 2, 3, 7, 64, 100, 128, 256}) {
      for (const int32_t rows : {16, 64, 128, 192}) {
        const Tiling tiling = make_tiling(with_lists(group, list_rows, 5, 3), rows, 64);
        ASSERT_EQ(list_rows % tiling.tokens, 0);
        ASSERT_EQ(group % tiling.heads, 0);
        ASSERT_LE(tiling.rows(), rows);
        ASSERT_GE(tiling.rows(), group <= rows ? group : 1);
      }
    }
  }
}

TEST(Tiling, WalksAListAndNotTheCache) {
  const Problem problem = with_lists(1, 1, 5, 30);
  const Tiling tiling = make_tiling(problem, 64, 64);
  EXPECT_EQ(tiling.tiles_walked({1000, 900000}).begin, 0);
  EXPECT_EQ(tiling.tiles_walked({1000, 900000}).end, 3);
  EXPECT_TRUE(tiling.tiles_walked({7, 7}).empty());
  EXPECT_TRUE(make_tiling(with_lists(1, 1, 0, 30), 64, 64).tiles_walked({0, 99}).empty());
}

TEST(Splits, UnderBatchInvariantDoNotFollowTheLengthOfLists) {
  const Sequence sequence{.rows = 1, .queries = 1, .keys = {0, 90000}, .band_end = kMaxTokens};
  const auto splits = [&](int32_t length) {
    Problem problem = with_lists(8, 1, length, 1);
    problem.batch_invariant = true;
    const Tiling tiling = make_tiling(problem, 64, 64);
    return splits_of(problem, tiling, sequence, load_of(sequence, tiling), 0, 0);
  };
  EXPECT_EQ(splits(2048), splits(65536));
}

}  // namespace
}  // namespace rapt::core
