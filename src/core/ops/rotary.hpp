// Moving one head of one new token, rotated by its position. The kernels that do so take any step
// that is a MovedHeads with rows(), stated(), batch_of_sums() (0 without prefix sums), and the
// functions sums_are_sound, find_head, is_legal and state.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "core/ops/append.hpp"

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

  // Whether the tables have the `count` positions from `first` on.
  RAPT_SHARED bool covers(int64_t first, int64_t count = 1) const {
    return pairs == 0 || count == 0 || (first >= 0 && first <= positions - count);
  }
};

// The length that a step states for a sequence with a bad value. Attention answers it with NaN.
inline constexpr int32_t kBadLength = -1;

// What a step moves. All three have one element type with the tables, unless k has 8 bits.
struct MovedHeads {
  int32_t q_heads = 0;   // to rotate: none without rotation
  int32_t kv_heads = 0;  // to append: none without new keys
  Transfer q, k, v;
  Rotary rotary;

  RAPT_SHARED int64_t heads() const { return q_heads + int64_t{2} * kv_heads; }
  RAPT_SHARED bool has_mixed_elements() const {
    return kind_of(k.to.element) == FormatKind::quantized;
  }
  RAPT_SHARED int32_t widest_dim() const { return greater(k.dim, v.dim); }
};

// kWidth neighbouring elements. Above 1, rows are contiguous, and on a GPU aligned to a run.
template <Element kElement, int kWidth>
struct alignas(bytes_of(kElement) * kWidth) Neighbours {
  using Real = std::conditional_t<kElement == Element::f64, double, float>;
  using Stored = std::conditional_t<bytes_of(kElement) == 2, uint16_t, Real>;
  Stored stored[kWidth];  // NOLINT(modernize-avoid-c-arrays): device code indexes it

  RAPT_SHARED static Stored* address(const View& view, int64_t row, int32_t column) {
    return static_cast<Stored*>(view.data) + row + (kWidth > 1 ? column : column * view.dim_stride);
  }

  RAPT_SHARED static Neighbours load(const View& view, int64_t row, int32_t column) {
#ifdef __CUDA_ARCH__
    return *reinterpret_cast<const Neighbours*>(address(view, row, column));
#else
    Neighbours run;
    std::memcpy(run.stored, address(view, row, column), sizeof run);
    return run;
#endif
  }

  RAPT_SHARED void store(const View& view, int64_t row, int32_t column) const {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<Neighbours*>(address(view, row, column)) = *this;
#else
    std::memcpy(address(view, row, column), stored, sizeof stored);
#endif
  }

  RAPT_SHARED Real get(int index) const { return load_real<Real>(stored, kElement, index); }
  RAPT_SHARED void set(int index, Real value) { store_real(stored, kElement, index, value); }
};

// All steps with 8-bit keys are compiled under this one name, and read each view by its own type.
inline constexpr Element kMixedElements = Element::e4m3;

template <>
struct Neighbours<kMixedElements, 1> {
  double value;

  RAPT_SHARED static Neighbours load(const View& view, int64_t row, int32_t column) {
    const int64_t at = row + column * view.dim_stride;
    if (kind_of(view.element) != FormatKind::quantized)
      return {load_real<double>(view.data, view.element, at)};
    return {widen_float8(static_cast<const uint8_t*>(view.data)[at], view.element)};
  }

  RAPT_SHARED void store(const View& view, int64_t row, int32_t column) const {
    const int64_t at = row + column * view.dim_stride;
    if (kind_of(view.element) != FormatKind::quantized)
      return store_real(view.data, view.element, at, value);
    static_cast<uint8_t*>(view.data)[at] = round_to_float8(static_cast<float>(value), view.element);
  }

  RAPT_SHARED double get(int /*index*/) const { return value; }
  RAPT_SHARED void set(int /*index*/, double to) { value = to; }
};

struct HeadMove {
  const Transfer* transfer = nullptr;  // none where there is nothing to move
  int64_t from = 0;                    // element offsets
  int64_t to = 0;
  int64_t position = 0;
  int32_t pairs = 0;
  bool in_tables = true;  // else the pairs become NaN, which later steps see too

  RAPT_SHARED int32_t dim() const { return transfer != nullptr ? transfer->dim : 0; }
};

// `head` counts those of q, then of k, then of v. A query stays in its place.
RAPT_SHARED HeadMove move_head(const MovedHeads& moved, int64_t head, KeyPlace from, KeyPlace to,
                               int64_t position) {
  const bool is_query = head < moved.q_heads;
  const bool is_value = head - moved.q_heads >= moved.kv_heads;
  const Transfer* transfer = is_query ? &moved.q : is_value ? &moved.v : &moved.k;
  if (!is_query) head -= moved.q_heads;
  if (!is_query && is_value) head -= moved.kv_heads;
  return {transfer,
          key_offset(transfer->from, from, static_cast<int32_t>(head)),
          key_offset(transfer->to, is_query ? from : to, static_cast<int32_t>(head)),
          clamp<int64_t>(position, 0, moved.rotary.positions - 1),
          is_value ? 0 : moved.rotary.pairs,
          moved.rotary.covers(position)};
}

// Rotates the kWidth pairs from number `pair`, which fill two runs.
template <Element kElement, int kWidth, bool kInterleaved>
RAPT_SHARED void rotate_pairs(const Rotary& rotary, const HeadMove& move, int32_t pair) {
  using Elements = Neighbours<kElement, kWidth>;
  const int32_t low = kInterleaved ? 2 * pair : pair;
  const int32_t high = low + (kInterleaved ? kWidth : move.pairs);
  const Elements cos = Elements::load(rotary.cos, move.position * rotary.cos.token_stride, pair);
  const Elements sin = Elements::load(rotary.sin, move.position * rotary.sin.token_stride, pair);
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): device code indexes it
  Elements runs[2] = {Elements::load(move.transfer->from, move.from, low),
                      Elements::load(move.transfer->from, move.from, high)};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int index = 0; index < kWidth; ++index) {
    const int first = kInterleaved ? 2 * index : index;
    const int second = first + (kInterleaved ? 1 : kWidth);
    const auto x = move.in_tables ? runs[first / kWidth].get(first % kWidth) : NAN;
    const auto y = runs[second / kWidth].get(second % kWidth);
    runs[first / kWidth].set(first % kWidth, x * cos.get(index) - y * sin.get(index));
    runs[second / kWidth].set(second % kWidth, y * cos.get(index) + x * sin.get(index));
  }
  runs[0].store(move.transfer->to, move.to, low);
  runs[1].store(move.transfer->to, move.to, high);
}

// Called for each multiple of kWidth below the head's size, in any order. Both that size and the
// number of pairs are multiples of kWidth.
template <Element kElement, int kWidth>
RAPT_SHARED void move_run(const Rotary& rotary, const HeadMove& move, int32_t column) {
  if (column >= 2 * move.pairs) {
    Neighbours<kElement, kWidth>::load(move.transfer->from, move.from, column)
        .store(move.transfer->to, move.to, column);
  } else if (column < move.pairs && rotary.interleaved) {
    rotate_pairs<kElement, kWidth, true>(rotary, move, column);
  } else if (column < move.pairs) {
    rotate_pairs<kElement, kWidth, false>(rotary, move, column);
  }
}

}  // namespace rapt::core
