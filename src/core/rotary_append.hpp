// All that GroupQueryAttention does before it attends, in one pass: it rotates the new queries and
// keys, appends keys and values to the cache, and states the lengths and sinks as a Problem has
// them. Whatever the lengths and positions hold, everything here stays inside the buffers.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/append.hpp"

namespace rapt::core {

struct Rotary {
  View cos, sin;      // a token for each position, and a dim for each pair
  int32_t pairs = 0;  // 0 for no rotation; dims past twice this are copied
  bool interleaved = false;
  int64_t positions = 0;

  // Optional; else a token's position is its place in the cache.
  Integers ids;  // with a stride of 1, to index by the two strides below
  int64_t ids_sequence_stride = 0;
  int64_t ids_token_stride = 0;
  bool ids_give_start = false;  // the first id is the position of every sequence's first token
};

struct RotaryAppend {
  int32_t batch = 0;
  int32_t tokens = 0;  // new ones in each sequence, padding included
  int32_t capacity = 0;
  int32_t q_heads = 0;   // to rotate: none without rotation
  int32_t kv_heads = 0;  // to append: none without new keys
  Transfer q, k, v;      // all of one type and head size
  Rotary rotary;
  Integers last_keys;     // the index of each sequence's last key, new ones included
  Integers valid_tokens;  // optional: how many of the new tokens are not padding

  int32_t* q_lens = nullptr;
  int32_t* kv_lens = nullptr;
  int32_t sink_count = 0;
  View given_sinks;  // along its heads; without data, each sink is 0
  float* sinks = nullptr;

  RAPT_SHARED int64_t rows() const { return int64_t{batch} * tokens; }
  RAPT_SHARED int64_t heads() const { return q_heads + int64_t{2} * kv_heads; }
};

// The places in the cache that a sequence's new tokens take.
RAPT_SHARED Range find_new_keys(const RotaryAppend& step, int32_t sequence) {
  const auto end = clamp<int64_t>(step.last_keys[sequence], -1, step.capacity - 1) + 1;
  const int64_t most = lesser<int64_t>(step.tokens, end);
  const auto count =
      step.valid_tokens ? clamp<int64_t>(step.valid_tokens[sequence], 0, most) : most;
  return {static_cast<int32_t>(end - count), static_cast<int32_t>(end)};
}

// Not yet clamped to the tables.
RAPT_SHARED int64_t find_position(const Rotary& rotary, int32_t sequence, int32_t token,
                                  int32_t key) {
  if (!rotary.ids) return key;
  if (rotary.ids_give_start) return lesser(rotary.ids[0], kOpenWindow) + token;
  return rotary.ids[sequence * rotary.ids_sequence_stride + token * rotary.ids_token_stride];
}

// Called for each index below the greater of `batch` and `sink_count`.
RAPT_SHARED void state_lengths_and_sinks(const RotaryAppend& step, int32_t index) {
  if (index < step.batch) {
    const Range keys = find_new_keys(step, index);
    step.q_lens[index] = keys.size();
    step.kv_lens[index] = keys.end;
  }
  if (index < step.sink_count) {
    const View& given = step.given_sinks;
    step.sinks[index] = given.data == nullptr ? 0
                                              : load_real<float>(given.data, given.element,
                                                                 index * given.head_stride);
  }
}

struct NewToken {
  KeyPlace from;
  int32_t key = 0;
  int64_t position = 0;
  bool valid = false;
};

RAPT_SHARED NewToken find_new_token(const RotaryAppend& step, int64_t row) {
  const auto sequence = static_cast<int32_t>(row / step.tokens);
  const auto token = static_cast<int32_t>(row % step.tokens);
  const Range keys = find_new_keys(step, sequence);
  if (token >= keys.size()) return {};
  const int32_t key = keys.begin + token;
  const int64_t position = find_position(step.rotary, sequence, token, key);
  return {{sequence, token}, key, clamp<int64_t>(position, 0, step.rotary.positions - 1), true};
}

// kWidth neighbouring elements. Above 1, rows are contiguous, and on a GPU aligned to a run.
template <Element kElement, int kWidth>
struct alignas(bytes_of(kElement) * kWidth) Run {
  using Real = std::conditional_t<kElement == Element::f64, double, float>;
  using Stored = std::conditional_t<bytes_of(kElement) == 2, uint16_t, Real>;
  Stored stored[kWidth];  // NOLINT(modernize-avoid-c-arrays): device code indexes it

  RAPT_SHARED static Stored* address(const View& view, int64_t row, int32_t column) {
    return static_cast<Stored*>(view.data) + row + (kWidth > 1 ? column : column * view.dim_stride);
  }

  RAPT_SHARED static Run load(const View& view, int64_t row, int32_t column) {
#ifdef __CUDA_ARCH__
    return *reinterpret_cast<const Run*>(address(view, row, column));
#else
    Run run;
    std::memcpy(run.stored, address(view, row, column), sizeof run);
    return run;
#endif
  }

  RAPT_SHARED void store(const View& view, int64_t row, int32_t column) const {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<Run*>(address(view, row, column)) = *this;
#else
    std::memcpy(address(view, row, column), stored, sizeof stored);
#endif
  }

  RAPT_SHARED Real get(int index) const { return load_real<Real>(stored, kElement, index); }
  RAPT_SHARED void set(int index, Real value) { store_real(stored, kElement, index, value); }
};

// One head of one new token.
struct HeadMove {
  const Transfer* transfer;
  int64_t from;  // element offsets
  int64_t to;
  int32_t pairs;
};

// `head` counts those of q, then of k, then of v.
RAPT_SHARED HeadMove find_head(const RotaryAppend& step, const NewToken& token, int64_t head) {
  const bool is_query = head < step.q_heads;
  const bool is_value = head - step.q_heads >= step.kv_heads;
  const Transfer* transfer = is_query ? &step.q : is_value ? &step.v : &step.k;
  if (!is_query) head -= step.q_heads;
  if (!is_query && is_value) head -= step.kv_heads;
  const KeyPlace to = is_query ? token.from : KeyPlace{token.from.outer, token.key};
  return {transfer, key_offset(transfer->from, token.from, static_cast<int32_t>(head)),
          key_offset(transfer->to, to, static_cast<int32_t>(head)),
          is_value ? 0 : step.rotary.pairs};
}

// Rotates the kWidth pairs from number `pair`, which fill two runs.
template <Element kElement, int kWidth, bool kInterleaved>
RAPT_SHARED void rotate_pairs(const Rotary& rotary, int64_t position, const HeadMove& move,
                              int32_t pair) {
  using Elements = Run<kElement, kWidth>;
  const int32_t low = kInterleaved ? 2 * pair : pair;
  const int32_t high = low + (kInterleaved ? kWidth : move.pairs);
  const Elements cos = Elements::load(rotary.cos, position * rotary.cos.token_stride, pair);
  const Elements sin = Elements::load(rotary.sin, position * rotary.sin.token_stride, pair);
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): device code indexes it
  Elements parts[2] = {Elements::load(move.transfer->from, move.from, low),
                       Elements::load(move.transfer->from, move.from, high)};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int index = 0; index < kWidth; ++index) {
    const int first = kInterleaved ? 2 * index : index;
    const int second = first + (kInterleaved ? 1 : kWidth);
    const auto x = parts[first / kWidth].get(first % kWidth);
    const auto y = parts[second / kWidth].get(second % kWidth);
    parts[first / kWidth].set(first % kWidth, x * cos.get(index) - y * sin.get(index));
    parts[second / kWidth].set(second % kWidth, y * cos.get(index) + x * sin.get(index));
  }
  parts[0].store(move.transfer->to, move.to, low);
  parts[1].store(move.transfer->to, move.to, high);
}

// Called for each multiple of kWidth below the head size, in any order. Both that size and the
// number of pairs are multiples of kWidth.
template <Element kElement, int kWidth>
RAPT_SHARED void move_run(const Rotary& rotary, int64_t position, const HeadMove& move,
                          int32_t column) {
  if (column >= 2 * move.pairs) {
    Run<kElement, kWidth>::load(move.transfer->from, move.from, column)
        .store(move.transfer->to, move.to, column);
  } else if (column < move.pairs && rotary.interleaved) {
    rotate_pairs<kElement, kWidth, true>(rotary, position, move, column);
  } else if (column < move.pairs) {
    rotate_pairs<kElement, kWidth, false>(rotary, position, move, column);
  }
}

}  // namespace rapt::core
