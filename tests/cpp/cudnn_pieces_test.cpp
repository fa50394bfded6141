// Whether the batch that cuDNN is told of shows each query its own keys, and fits its buffers.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "cuda/cudnn/batching.hpp"
#include "cudnn_problems.hpp"

namespace rapt::cuda::cudnn {
namespace {

constexpr int64_t kOpen = core::kOpenWindow;

// By cuDNN's documentation, key by key.
bool cudnn_shows(const Band& band, const Piece& piece, int32_t query, int32_t key) {
  const int32_t column = key - piece.keys.begin;
  int32_t row = query - piece.queries.begin;
  if (band.diagonal == Diagonal::bottom_right) row += piece.keys.size() - piece.queries.size();
  return piece.keys.contains(key) && (band.right == Band::kOpen || column <= row + band.right) &&
         (band.left == Band::kOpen || column > row - (band.left + 1));
}

// Returns whether cuDNN gets the sequence.
bool expect_same_keys(const Problem& problem) {
  Batching batching = choose_batching(problem, gpu(100));
  const bool is_cut_anywhere = batching.band.right == 0 || batching.band == Band{};
  if (batching.cuts && is_cut_anywhere) batching.piece_queries = 2;
  const core::Sequence sequence = core::find_sequence(problem, 0, {});
  const Portion portion = portion_of(problem, batching, sequence);
  if (portion.is_left_over()) return false;
  for (int32_t query = 0; query < sequence.queries; ++query) {
    const int32_t index = (query - portion.first_query) / batching.piece_queries;
    if (portion.pieces == 0 || query < portion.first_query) {
      EXPECT_TRUE(sequence.seen_by(query).empty());
      continue;
    }
    Piece piece = portion.piece(problem, batching, index);
    EXPECT_TRUE(index < portion.pieces && piece.queries.contains(query));
    EXPECT_FALSE(sequence.seen_by(query).empty());
    if (!plan_key(problem, batching, 0).has_lengths)
      piece.keys = {0, static_cast<int32_t>(problem.keys.capacity)};
    for (int32_t key = 0; key < problem.keys.capacity; ++key)
      EXPECT_EQ(cudnn_shows(batching.band, piece, query, key),
                sequence.seen_by(query).contains(key));
  }
  return true;
}

TEST(CudnnPieces, CudnnSeesOurKeysOrTheSequenceIsLeftOver) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): it must repeat
  const auto draw = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  };
  int taken = 0;
  for (int round = 0; round < 50000 && !HasFailure(); ++round) {
    Problem problem = dense(draw(1, 7), 2 * draw(1, 5));
    const int64_t queries = draw(-1, problem.queries.capacity);
    const int64_t keys = draw(-1, problem.keys.capacity);
    const int64_t start = draw(0, 4);
    const bool has_pages = draw(0, 2) == 0;
    if (has_pages) problem = paged(problem, 2);
    if (draw(0, 1) == 0) problem.queries.lens = {&queries, 0, true};
    if (has_pages || draw(0, 1) == 0) problem.keys.lens = {&keys, 0, true};
    if (draw(0, 3) == 0) problem.kv_starts = {&start, 0, true};
    problem.left = draw(0, 1) == 0 ? kOpen : draw(0, 11);
    problem.right = draw(0, 2) == 0 ? kOpen : draw(0, 1) * draw(0, 8);
    problem.bottom_right = draw(0, 2) > 0;
    problem.q_offset = draw(-4, 8) * draw(0, 1);
    const bool is_taken = expect_same_keys(problem);
    const bool is_usual = problem.bottom_right && !problem.kv_starts && !problem.keys.lens &&
                          problem.queries.capacity <= problem.keys.capacity;
    EXPECT_TRUE(is_taken || !is_usual) << round;
    taken += is_taken;
  }
  EXPECT_GT(taken, 35000);
}

// The steps of the GPU's first pass, in series.
std::vector<Portion> portions_of(const Problem& problem, const Batching& batching) {
  std::vector<Portion> portions;
  core::TokensBefore before;
  int64_t pieces = 0;
  for (int32_t index = 0; index < problem.batch; ++index) {
    portions.push_back(portion_of(problem, batching, core::find_sequence(problem, index, before)));
    pieces += portions.back().pieces;
    before = core::step_past(problem, index, before);
  }
  int64_t work = 0;
  for (Portion& portion : portions) {
    if (pieces > batching.slots) make_room(portion);
    work += splittable_work(problem, batching, portion);
  }
  for (Portion& portion : portions) choose_splits(problem, batching, work, portion);
  return portions;
}

void expect_splits_tile_the_keys(const Problem& problem, const Batching& batching,
                                 const Portion& portion) {
  int32_t next = portion.sequence.keys.begin;
  for (int32_t split = 0; split < portion.splits; ++split) {
    const core::Range keys = portion.keys_of_split(problem, split);
    ASSERT_TRUE(keys.begin == next && keys.size() >= kLeastSplitKeys);
    ASSERT_EQ(keys.begin % problem.pages.page_size, 0);
    next = keys.end;
  }
  for (int32_t index = 0; index < portion.pieces; ++index) {
    const Piece piece = portion.piece(problem, batching, index);
    ASSERT_EQ(piece.keys.begin, next);
    ASSERT_TRUE(cudnn_shows(batching.band, piece, piece.queries.begin, next));
  }
}

TEST(CudnnPieces, AnyBatchFitsItsSlotsAndPartials) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): it must repeat
  const auto up_to = [&](int bits) {
    return static_cast<int32_t>(random() % (1U << random() % bits));
  };
  int with_splits = 0;
  for (int round = 0; round < 3000 && !HasFailure(); ++round) {
    const int32_t batch = 1 + up_to(10);
    const int bits = 6 + round % 7;
    std::vector<int32_t> q_lens;
    std::vector<int32_t> kv_lens;
    int64_t tokens = 1;
    for (int32_t index = 0; index < batch; ++index) {
      tokens += q_lens.emplace_back(up_to(bits));
      kv_lens.push_back(q_lens.back() + 8 * up_to(13));
    }
    Problem problem = paged(packed(batch, tokens, 1 << 16), 1 << round % 11);
    problem.q_heads = 8 << round % 3;
    problem.queries = {core::Storage::packed, tokens, {q_lens.data(), 1}, {}};
    problem.keys.lens = {kv_lens.data(), 1};
    const Batching batching = choose_batching(problem, gpu(100));
    int64_t slots = 0;
    int64_t split_slots = 0;
    int64_t partial_rows = 0;
    for (const Portion& portion : portions_of(problem, batching)) {
      EXPECT_TRUE(portion.pieces > 0 || portion.sequence.queries < kLongSequence);
      expect_splits_tile_the_keys(problem, batching, portion);
      slots += portion.pieces;
      split_slots += int64_t{portion.pieces} * portion.splits;
      partial_rows += int64_t{portion.queries()} * portion.splits;
    }
    EXPECT_LE(slots, batching.slots);
    EXPECT_LE(split_slots, batching.split_slots);
    EXPECT_LE(partial_rows, most_partial_rows(problem, batching));
    with_splits += split_slots > 0;
  }
  EXPECT_GT(with_splits, 200);
}

TEST(CudnnPieces, AShortChunkOverALongCacheFillsTheGpu) {
  const int32_t queries = 128;
  const int32_t keys = 32768;
  Problem problem = paged(packed(1, queries, 131072), 16);
  problem.queries = {core::Storage::packed, queries, {&queries, 1}, {}};
  problem.keys.lens = {&keys, 1};
  const int32_t splits = portions_of(problem, choose_batching(problem, gpu(100)))[0].splits;
  EXPECT_GT(splits * problem.q_heads, 148 * 2 * 0.9);
  EXPECT_LE(splits * problem.q_heads, 148 * 2);
}

}  // namespace
}  // namespace rapt::cuda::cudnn
