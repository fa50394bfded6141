// Walks every block's share of a decode, and counts what each tile gets.
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "core_problems.hpp"
#include "cuda/scheduler/fixed_split.hpp"

namespace rapt::core::test {
namespace {

std::vector<WorkRange> segments_of(const Problem& problem, const Tiling& tiling,
                                   const CtaGroups& teams, uint32_t block) {
  uint32_t total = 0;
  for (const Sequence& sequence : sequences_of(problem))
    total += cells_of(sequence, tiling, teams).count;
  StreamKCursor cursor;
  cursor.sequence = find_sequence(problem, 0, {});
  cursor.cells = cells_of(cursor.sequence, tiling, teams);
  cursor.take_share(total, teams, block);
  std::vector<WorkRange> segments;
  while (!cursor.done()) segments.push_back(cursor.next(problem, tiling, teams, block));
  return segments;
}

// A tile of query rows: its sequence, first head and first query.
using TileName = std::tuple<int32_t, int32_t, int32_t>;

void expect_whole_and_in_order(const std::vector<WorkRange>& parts, Range wanted,
                               const Tiling& tiling) {
  std::vector<int32_t> covered;
  for (int32_t part = 0; const WorkRange& segment : parts) {
    EXPECT_EQ(segment.work.splits, std::ssize(parts));
    EXPECT_EQ(segment.part, part);
    EXPECT_EQ(segment.first_block, parts[0].first_block);
    EXPECT_EQ(segment.work.first_partial, parts[0].first_slot + part * tiling.rows());
    for (int32_t tile = segment.work.key_tiles.begin; tile < segment.work.key_tiles.end; ++tile)
      covered.push_back(tile);
    ++part;
  }
  std::vector<int32_t> expected(wanted.size());
  std::iota(expected.begin(), expected.end(), wanted.begin);
  EXPECT_EQ(covered, expected);
}

// A cluster's blocks have the same segment, but for their own keys and counters.
void join(WorkRange& whole, const WorkRange& next, uint32_t rank) {
  EXPECT_EQ(next.work.splits, whole.work.splits);
  EXPECT_EQ(next.work.first_partial, whole.work.first_partial);
  EXPECT_TRUE(whole.work.splits == 1 || next.first_block == int64_t{whole.first_block} + rank);
  EXPECT_EQ(next.work.key_tiles.begin, whole.work.key_tiles.end);
  whole.work.key_tiles.end = next.work.key_tiles.end;
}

using Tiles = std::map<TileName, std::vector<WorkRange>>;

void add(Tiles& tiles, const WorkRange& segment, uint32_t rank) {
  const WorkTile& work = segment.work;
  auto& parts = tiles[{work.sequence.index, work.first_head, work.queries.begin}];
  rank == 0 ? parts.push_back(segment) : join(parts.back(), segment, rank);
}

struct Decode {
  Problem problem;
  Tiling tiling;
  CtaGroups teams;
};

Decode random_decode(Random& random) {
  Problem problem = random_problem(random, 6, 200);
  problem.kv_heads *= random.pick({1, 4});
  problem.q_heads = problem.kv_heads * random.pick({1, 3, 8});
  const Tiling tiling = make_decode_tiling(problem, random.between(1, 6), random.pick({4, 16}), 8);
  CtaGroups teams = form_cluster_teams(tiling, problem.batch, 200, random.between(1, 2), 264);
  if (teams.count == 0 || random.between(0, 1) == 0)
    teams = form_teams(tiling, problem.batch, 25, random.pick({1, 3, 16, 264}));
  return {problem, tiling, teams};
}

// Returns how many lanes are cut.
int64_t expect_each_tile_once(const Decode& decode, const Tiles& tiles) {
  const auto& [problem, tiling, teams] = decode;
  size_t expected_tiles = 0;
  std::set<int64_t> slots;
  std::set<int32_t> counters;
  for (const Sequence& sequence : sequences_of(problem))
    for (int32_t tile = 0; tile < tiling.query_tiles(sequence) * tiling.head_groups; ++tile) {
      const WorkTile whole = make_work(problem, tiling, sequence, tile / tiling.head_groups,
                                       tile % tiling.head_groups);
      const auto& parts = tiles.at({sequence.index, whole.first_head, whole.queries.begin});
      expect_whole_and_in_order(parts, whole.key_tiles, tiling);
      ++expected_tiles;
      if (parts.size() == 1) continue;
      EXPECT_TRUE(counters.insert(parts[0].first_block).second);
      EXPECT_LT(parts[0].first_block, teams.blocks());
      for (const WorkRange& segment : parts) {
        EXPECT_TRUE(slots.insert(segment.work.first_partial).second);
        EXPECT_LE(segment.work.first_partial + tiling.rows(), share_slots(tiling, teams));
      }
    }
  EXPECT_EQ(tiles.size(), expected_tiles);
  return std::ssize(counters);
}

TEST(Shares, CoverEachKeyTileOnceWithSlotsAndCountersOfTheirOwn) {
  int64_t cut_lanes = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Decode decode = random_decode(random);
    const auto& [problem, tiling, teams] = decode;
    Tiles tiles;
    for (uint32_t block = 0; block < teams.blocks(); ++block)
      for (const WorkRange& segment : segments_of(problem, tiling, teams, block))
        add(tiles, segment, teams.rank_of(block));
    cut_lanes += expect_each_tile_once(decode, tiles);
  }
  EXPECT_GT(cut_lanes, 1000);
}

TEST(Shares, CutNoLaneWhereEachWorkerHasTheSameNumber) {
  for (const uint32_t lanes_each : {1, 2, 3})
    for (uint32_t in_lane = 1; in_lane < 9; ++in_lane) {
      const CtaGroups teams{256};
      StreamKCursor cursor;
      cursor.take_share(teams.count * lanes_each * in_lane, teams, 0);
      EXPECT_EQ(cursor.share % in_lane, 0U) << "the host gives such a call no workspace";
    }
}

TEST(FixedSplit, CoverEachKeyTileOnceWithSlotsAndCountersOfTheirOwn) {
  int64_t cut_lanes = 0;
  for (uint64_t seed = 0; seed < 8000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Decode decode = random_decode(random);
    const auto& [problem, tiling, teams] = decode;
    const FixedSplit seats = make_seats(problem, tiling, teams, random.between(0, 3));
    if (problem.queries.storage != Storage::dense || seats.each == 0) continue;
    const std::vector<Sequence> sequences = sequences_of(problem);
    Tiles tiles;
    for (uint32_t block = 0; block < teams.blocks(); ++block) {
      const Seat seat(seats, teams, block);
      WorkRange segment;
      if (seat.find_segment(problem, tiling, seats, teams, sequences.at(seat.sequence()), segment))
        add(tiles, segment, teams.rank_of(block));
    }
    cut_lanes += expect_each_tile_once(decode, tiles);
  }
  EXPECT_GT(cut_lanes, 300);
}

TEST(FixedSplit, SuitShortOrEvenLanesAlone) {
  const CtaGroups teams{32};
  const FixedSplit seats{
      .each = 4, .lanes = 8, .query_tiles = 1, .sequence_lanes = 1, .cut_cells = 3};
  EXPECT_TRUE(seats.suit(teams, 1000, 8 * 950));
  EXPECT_TRUE(seats.suit(teams, 10, 17));
  EXPECT_FALSE(seats.suit(teams, 1000, 8 * 500));
}

TEST(Corner, SeesWhatItsSequenceSees) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    const Problem problem = random_problem(random, 12, 30);
    for (const Sequence& sequence : sequences_of(problem)) {
      const int32_t first_query = random.between(0, sequence.queries);
      const int32_t first_key = random.between(0, 30);
      const Corner corner = sequence.corner(first_query, first_key);
      for (int32_t query = first_query; query < sequence.queries; ++query)
        for (int32_t key = first_key; key < 40; ++key)
          ASSERT_EQ(corner.seen_by(query - first_query).contains(key - first_key),
                    sequence.seen_by(query).contains(key))
              << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace rapt::core::test
