// Tiles and parts, over every small size.
#include <gtest/gtest.h>

#include "core/schedule/tiling.hpp"

namespace rapt::core {
namespace {

TEST(Tiling, PacksWholeGroupsAndWastesUnderATenthOfTheRows) {
  Problem problem;
  problem.kv_heads = 3;
  for (int32_t group = 1; group <= 300; ++group) {
    problem.q_heads = group * problem.kv_heads;
    for (int32_t rows = 1; rows <= 256; ++rows) {
      const Tiling tiling = make_tiling(problem, rows, 64);
      ASSERT_EQ(group % tiling.heads, 0);
      ASSERT_EQ(tiling.heads * tiling.head_groups, problem.q_heads);
      ASSERT_LE(tiling.rows(), rows);
      ASSERT_GT(tiling.rows() * 10, rows * 9);
    }
  }
}

TEST(Tiling, FindsTheTilesThatTouchAndThoseThatLieWithin) {
  for (int32_t size = 1; size <= 9; ++size) {
    const Tiling tiling{1, 1, size, 1};
    for (int32_t begin = 0; begin <= 30; ++begin) {
      for (int32_t end = 0; end <= 30; ++end) {
        for (int32_t tile = 0; tile <= 31; ++tile) {
          const int32_t shared = lesser(end, (tile + 1) * size) - greater(begin, tile * size);
          ASSERT_EQ(tiling.tiles_touching({begin, end}).contains(tile), shared > 0);
          ASSERT_EQ(tiling.tiles_within({begin, end}).contains(tile), shared == size);
        }
      }
    }
  }
}

TEST(Tiling, ReachesTheLongestSequence) {
  const Tiling tiling{1, 192, 176, 1};
  Sequence sequence;
  sequence.rows = kMaxTokens;
  EXPECT_EQ(tiling.queries_of(sequence, tiling.query_tiles(sequence) - 1).end, kMaxTokens);
  EXPECT_EQ(tiling.tiles_touching({0, kMaxTokens}).end, kMaxTokens / 176 + 1);
}

TEST(PartOf, CutsIntoAdjacentRunsThatGrowByAtMostOne) {
  for (const int32_t begin : {0, 5, kMaxTokens - 300}) {
    for (int32_t size = 0; size <= 300; ++size) {
      for (int32_t parts = 1; parts <= 64; ++parts) {
        Range previous{begin, begin};
        for (int32_t part = 0; part < parts; ++part) {
          const Range run = part_of({begin, begin + size}, part, parts);
          ASSERT_EQ(run.begin, previous.end);
          ASSERT_GE(run.size(), greater(previous.size(), size / parts));
          ASSERT_LE(run.size(), size / parts + 1);
          previous = run;
        }
        ASSERT_EQ(previous.end, begin + size);
      }
    }
  }
}

}  // namespace
}  // namespace rapt::core
