// Where tokens are and which keys a query sees, against brute force.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "core/unowned_rows.hpp"
#include "core_problems.hpp"

namespace rapt::core::test {
namespace {

constexpr int32_t kQueries = 7;
constexpr int32_t kKeys = 11;

void expect_visibility(const Problem& problem, const Sequence& sequence) {
  for (int32_t key = -1; key <= kKeys; ++key) {
    bool ever = false;
    for (int32_t begin = 0; begin < sequence.rows; ++begin) {
      const bool seen = sees(problem, sequence.index, begin, key);
      ASSERT_EQ(sequence.seen_by(begin).contains(key), seen);
      ever |= seen;
      bool any = false;
      bool all = true;
      for (int32_t end = begin + 1; end <= sequence.rows; ++end) {
        any |= sees(problem, sequence.index, end - 1, key);
        all &= sees(problem, sequence.index, end - 1, key);
        ASSERT_EQ(sequence.seen_by_any({begin, end}).contains(key), any);
        ASSERT_EQ(sequence.seen_by_all({begin, end}).contains(key), all);
      }
    }
    ASSERT_EQ(sequence.keys.contains(key), ever);
  }
}

TEST(Sequence, RangesAreExactlyTheVisibleKeys) {
  for (int seed = 0; seed < 20000; ++seed) {
    Random random(seed);
    const Problem problem = random_problem(random, kQueries, kKeys);
    for (const Sequence& sequence : sequences_of(problem))
      ASSERT_NO_FATAL_FAILURE(expect_visibility(problem, sequence)) << "seed " << seed;
  }
}

TEST(Sequence, EveryLengthFormFindsTheSameTokens) {
  const std::array<int32_t, 8> strided_lens{3, -9, 0, -9, 5, -9, 1, -9};
  const std::array<int64_t, 5> sums{0, 3, 3, 8, 9};
  const Integers lens{strided_lens.data(), 2, false};
  const Integers offsets{sums.data(), 1, true};
  for (const Tokens& tokens :
       {Tokens{Storage::packed, 12, lens, {}}, Tokens{Storage::packed, 12, {}, offsets},
        Tokens{Storage::packed, 12, lens, offsets}}) {
    Problem problem;
    problem.batch = 4;
    problem.queries = problem.keys = tokens;
    for (const Sequence& sequence : sequences_of(problem)) {
      EXPECT_EQ(sequence.first_query_row, sums.at(sequence.index));
      EXPECT_EQ(sequence.first_key_row, sums.at(sequence.index));
      EXPECT_EQ(sequence.rows, lens[sequence.index]);
      EXPECT_EQ(sequence.keys.size(), lens[sequence.index]);
    }
  }
}

TEST(Sequence, PositionsNearTheLimitDoNotOverflow) {
  Problem problem;
  problem.batch = 1;
  problem.queries.capacity = problem.keys.capacity = kMaxTokens;
  problem.left = 2;
  problem.right = 5;
  const Range seen = find_sequence(problem, 0, {}).seen_by(kMaxTokens - 1);
  EXPECT_EQ(seen.begin, kMaxTokens - 3);
  EXPECT_EQ(seen.end, kMaxTokens);

  problem.bottom_right = false;
  problem.left = kOpenWindow;
  problem.right = 0;
  problem.q_offset = INT64_MAX;
  EXPECT_EQ(find_sequence(problem, 0, {}).seen_by(0).size(), kMaxTokens);
  problem.q_offset = INT64_MIN;
  EXPECT_TRUE(find_sequence(problem, 0, {}).keys.empty());
}

constexpr int32_t kCapacity = 24;
constexpr int32_t kPageSize = 4;
constexpr int32_t kPoolPages = 5;

Problem garbage_problem(Random& random) {
  Problem problem;
  problem.batch = 4;
  const auto garbage = [&](int32_t count) {
    return random.integers(count, [&] {
      return random.pick<int64_t>({INT64_MIN, INT32_MIN, -1, 0, 3, 17, kCapacity, kCapacity + 1,
                                   INT32_MAX, int64_t{1} << 32, INT64_MAX});
    });
  };
  problem.queries.storage = random.pick({Storage::dense, Storage::packed});
  problem.keys.storage = random.pick({Storage::dense, Storage::packed, Storage::paged});
  for (Tokens* side : {&problem.queries, &problem.keys}) {
    side->capacity = kCapacity;
    if (side->storage == Storage::packed && random.chance(60)) side->offsets = garbage(5);
    if (!side->offsets || random.chance(50)) side->lens = garbage(4);
  }
  problem.pages = {garbage(4 * kCapacity / kPageSize), kCapacity / kPageSize, kPageSize,
                   kPoolPages};
  if (random.chance(50)) problem.kv_starts = garbage(4);
  problem.bottom_right = random.chance(50);
  if (!problem.bottom_right) problem.q_offsets = garbage(4);
  problem.left = random.pick<int64_t>({0, 9, kOpenWindow});
  problem.right = random.pick<int64_t>({0, 9, kOpenWindow});
  return problem;
}

void expect_inside_buffers(const Problem& problem, const Sequence& sequence) {
  ASSERT_TRUE(0 <= sequence.queries && sequence.queries <= sequence.rows);
  ASSERT_TRUE(0 <= sequence.first_query_row &&
              sequence.first_query_row + sequence.rows <= kCapacity);
  ASSERT_TRUE(0 <= sequence.keys.begin && sequence.keys.end <= kCapacity);
  const bool paged = problem.keys.storage == Storage::paged;
  for (int32_t key = sequence.keys.begin; key < sequence.keys.end; ++key) {
    const KeyPlace place = find_key(problem, sequence, key);
    ASSERT_TRUE((Range{0, paged ? kPoolPages : problem.batch}.contains(place.outer)));
    ASSERT_TRUE((Range{0, paged ? kPageSize : kCapacity}.contains(place.token)));
  }
  for (int32_t query = 0; query < sequence.rows; ++query) {
    const Range seen = sequence.seen_by(query);
    ASSERT_TRUE(seen.empty() ||
                (sequence.keys.begin <= seen.begin && seen.end <= sequence.keys.end));
  }
}

TEST(Sequence, GarbageLengthsAndPagesStayInsideTheBuffers) {
  for (int seed = 0; seed < 20000; ++seed) {
    Random random(seed);
    const Problem problem = garbage_problem(random);
    for (const Sequence& sequence : sequences_of(problem))
      ASSERT_NO_FATAL_FAILURE(expect_inside_buffers(problem, sequence)) << "seed " << seed;
  }
}

bool host_accepts(const Tokens& tokens, int32_t batch) {
  int64_t before = 0;
  for (int32_t index = 0; index < batch; ++index) {
    int64_t room = tokens.capacity - before;
    if (tokens.offsets) {
      const int64_t first = tokens.offsets[index];
      const int64_t end = tokens.offsets[index + 1];
      if (first < 0 || end < first || end > tokens.capacity) return false;
      room = end - first;
    }
    if (!tokens.lens) continue;
    if (tokens.lens[index] < 0 || tokens.lens[index] > room) return false;
    if (tokens.back_to_back()) before += tokens.lens[index];
  }
  return true;
}

TEST(Sequence, GarbageLengthsPoisonASequenceAndEveryRowHasOneOwner) {
  for (int seed = 0; seed < 20000; ++seed) {
    Random random(seed);
    Problem problem = garbage_problem(random);
    problem.kv_starts = {};
    if (seed % 2 == 0) problem.keys = {Storage::dense, kCapacity, {}, {}};
    const auto sequences = sequences_of(problem);
    EXPECT_EQ(std::ranges::none_of(sequences, &Sequence::invalid),
              host_accepts(problem.queries, 4) && host_accepts(problem.keys, 4))
        << "seed " << seed;
    if (problem.queries.storage != Storage::packed) continue;
    int64_t row = leading_gap(problem).end;
    TokensBefore before;
    for (const Sequence& sequence : sequences) {
      const RowGap gap = gap_after(problem, sequence.index, before);
      ASSERT_TRUE(sequence.first_query_row == row && gap.begin == row + sequence.rows &&
                  gap.begin <= gap.end)
          << "seed " << seed;
      row = gap.end;
      before = step_past(problem, sequence.index, before);
    }
    EXPECT_EQ(row, kCapacity);
  }
}

TEST(Sequence, PagedKeysFollowAStridedTableWith64BitOffsets) {
  const std::array<int32_t, 4> page_major{7, 131072, 2, 5};
  Problem problem;
  problem.batch = 2;
  problem.queries.capacity = 1;
  problem.keys = {Storage::paged, 32, {}, {}};
  problem.pages = {{page_major.data(), 2, false}, 1, 16, 131073};
  const Sequence second = find_sequence(problem, 1, {});
  const View pool{nullptr, 16384, 128, 1024, 1};
  EXPECT_EQ(key_offset(pool, find_key(problem, second, 15), 3), (int64_t{1} << 31) + 15360 + 384);
  EXPECT_EQ(key_offset(pool, find_key(problem, second, 16), 0), 5 * 16384);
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
