// The sequence that each new token belongs to, whatever the prefix sums hold.
#pragma once

#include "core/sequence.hpp"

namespace rapt::core {

// One of `count` threads that share a check, each taking every count-th element.
struct ThreadSlice {
  int32_t index = 0;
  int32_t count = 1;
};

RAPT_SHARED int64_t rows_of(const Tokens& tokens, int32_t batch) {
  return tokens.storage == Storage::packed ? tokens.capacity : tokens.capacity * batch;
}

// Whether this thread's prefix sums lie inside the tensor and never fall.
RAPT_SHARED bool sums_are_sound(const Tokens& tokens, int32_t batch, ThreadSlice thread) {
  bool sound = true;
  for (int64_t index = thread.index; tokens.offsets && index < batch; index += thread.count) {
    const int64_t begin = tokens.offsets[index];
    const int64_t end = tokens.offsets[index + 1];
    sound &= begin >= 0 && begin <= end && end <= tokens.capacity;
  }
  return sound;
}

// Reads prefix sums in order. A sequence is sound if its rows lie inside the tensor, and after
// those of every earlier sequence.
struct SumsWalk {
  int64_t reached = 0;

  RAPT_SHARED bool is_sound(const Tokens& tokens, int32_t sequence) {
    const Span span = find_span(tokens, sequence, false, reached);
    reached = span.first_row;
    return span.valid;
  }
};

// `sorted`, here and below, is what sums_are_sound gave on every thread. Without it, work is slow.
RAPT_SHARED bool has_sound_rows(const Tokens& tokens, int32_t sequence, bool sorted) {
  if (sorted || !tokens.offsets) return true;
  SumsWalk walk;
  for (int32_t earlier = 0; earlier < sequence; ++earlier) walk.is_sound(tokens, earlier);
  return walk.is_sound(tokens, sequence);
}

// The only sequence that may hold `row`, or -1. There is at least one sequence.
RAPT_SHARED int32_t sequence_at(const Tokens& tokens, int32_t batch, int64_t row, bool sorted) {
  int32_t low = 0;
  if (!sorted) {
    for (SumsWalk walk; low < batch; ++low) {
      if (walk.is_sound(tokens, low) && row < tokens.offsets[low + 1]) return low;
    }
    return -1;
  }
  for (int32_t high = batch; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    (tokens.offsets[middle] <= row ? low : high) = middle;
  }
  return low;
}

// How many new tokens a sequence with sound rows has.
RAPT_SHARED int64_t count_fresh(const Tokens& tokens, int32_t sequence) {
  return tokens.offsets ? tokens.offsets[sequence + 1] - tokens.offsets[sequence] : tokens.capacity;
}

// Row number `row` of dense or packed tokens.
struct FreshToken {
  KeyPlace place;
  int32_t sequence = 0;
  int64_t index = 0;  // in its sequence
  bool valid = false;
};

RAPT_SHARED FreshToken find_fresh(const Tokens& tokens, int32_t batch, int64_t row, bool sorted) {
  if (row >= rows_of(tokens, batch)) return {};
  if (tokens.storage != Storage::packed) {
    const auto sequence = static_cast<int32_t>(row / tokens.capacity);
    return {{sequence, row % tokens.capacity}, sequence, row % tokens.capacity, true};
  }
  const int32_t sequence = sequence_at(tokens, batch, row, sorted);
  if (sequence < 0) return {};
  const int64_t index = row - tokens.offsets[sequence];
  return {{0, row}, sequence, index, index >= 0 && index < count_fresh(tokens, sequence)};
}

}  // namespace rapt::core
