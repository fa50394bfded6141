// Decode's fast path for the lengths of an ordinary step: a key length for each sequence, and
// perhaps prefix sums of packed queries. It gives what core::find_sequence gives, in a tenth of the
// instructions and with no scan over the batch. A batch with a bad value is left to that function.
#pragma once

#include "core/features.hpp"
#include "core/sequence.hpp"

namespace rapt::cuda {

inline constexpr core::FastPath kSimpleLengths{
    "simple lengths", core::kHalfTypes | core::k8BitFormats | [] {
      using enum core::Feature;
      return core::Features{
          packed_queries,  paged_keys,     kv_lens,       right_bound, left_bound, odd_scale,
          softcap,         alibi,          sinks,         lse,         fill,       num_splits,
          batch_invariant, some_sequences, quantized_out, fp8_blocks};
    }()};

// With no more tokens than this, no position overflows 32 bits.
inline constexpr int64_t kMostSimpleTokens = 1 << 29;

inline bool has_simple_lengths(const core::Problem& problem) {
  return kSimpleLengths.serves(problem) &&
         core::greater(problem.queries.capacity, problem.keys.capacity) <= kMostSimpleTokens;
}

// One sequence's, as they were read. A value that does not fit is UINT32_MAX.
struct SimpleLengths {
  uint32_t first_row = 0;  // of its queries: 0 unless they are packed
  uint32_t end_row = 0;
  uint32_t keys = 0;

  RAPT_SHARED bool differ_from(const SimpleLengths& other) const {
    return (first_row != other.first_row) | (end_row != other.end_row) | (keys != other.keys);
  }

  // If this holds for every sequence, the prefix sums never fall, so no two have the same row.
  RAPT_SHARED bool have_valid_rows(const core::Problem& problem) const {
    return (first_row <= end_row) & (end_row <= static_cast<uint32_t>(problem.queries.capacity));
  }

  RAPT_SHARED bool have_valid_keys(const core::Problem& problem) const {
    return keys <= static_cast<uint32_t>(problem.keys.capacity);
  }

  RAPT_SHARED bool are_valid(const core::Problem& problem) const {
    const bool valid_rows = have_valid_rows(problem);
    const bool valid_keys = have_valid_keys(problem);
    return valid_rows & valid_keys;
  }

  RAPT_SHARED uint32_t rows() const { return end_row - first_row; }
  RAPT_SHARED bool own(uint32_t row) const { return row - first_row < rows(); }

  RAPT_SHARED core::Sequence as_sequence(const core::Problem& problem, int32_t index) const {
    core::Sequence sequence = as_served_sequence(problem, index);
    if (!problem.served.contains(sequence.queries)) sequence.rows = sequence.queries = 0;
    if (sequence.queries == 0) sequence.keys = {};
    return sequence;
  }

  // For one that is served, and has a query.
  RAPT_SHARED core::Sequence as_served_sequence(const core::Problem& problem, int32_t index) const {
    const auto side = [](int64_t reach) {
      return static_cast<int32_t>(core::lesser(reach, 2 * kMostSimpleTokens));
    };
    const auto queries = static_cast<int32_t>(end_row - first_row);
    const auto end = static_cast<int32_t>(keys);
    core::Sequence sequence;
    sequence.first_query_row = first_row;
    sequence.q_offset = end - queries;
    sequence.index = index;
    sequence.rows = sequence.queries = queries;
    sequence.band_begin = end - queries - side(problem.left);
    sequence.band_end = end - queries + side(problem.right) + 1;
    sequence.keys = {core::greater(sequence.band_begin, 0), end};
    return sequence;
  }
};

}  // namespace rapt::cuda
