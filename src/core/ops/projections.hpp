// What ONNX's operators do to their inputs before they attend: biases, norms and padding masks.
// Each is an item step: see item_step.hpp.
#pragma once

#include "core/ops/rotary.hpp"

namespace rapt::core {

// Over the threads of a slice, which are one on the CPU and a warp on a GPU.
template <class Number>
RAPT_SHARED Number sum_over_slice(Number value) {
#ifdef __CUDA_ARCH__
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(0xFFFFFFFF, value, lanes);
#endif
  return value;
}

// Rows of q, k or v, and a vector of weights for each head.
struct WeightedRows : Transfer {
  View weights;
  int64_t outer = 0;
  int64_t tokens = 0;
  int32_t heads = 0;
  double epsilon = 0;  // of a norm

  RAPT_SHARED int64_t count() const { return outer * tokens; }

  template <class Fits>
  [[nodiscard]] bool all_rows(const Fits& fits) const {
    return outer == 0 || (fits(from, dim) && fits(to, dim) && fits(weights, dim));
  }
};

// An item is a token.
struct BiasAdd {
  static constexpr bool kNeedsRuns = false;
  WeightedRows q, k, v;

  RAPT_SHARED int64_t items() const { return q.count() + k.count() + v.count(); }
  [[nodiscard]] int64_t item_elements() const { return int64_t{q.heads} * q.dim; }
  [[nodiscard]] Element element() const { return q.to.element; }
  template <class Fits>
  [[nodiscard]] bool all_rows(const Fits& fits) const {
    return q.all_rows(fits) && k.all_rows(fits) && v.all_rows(fits);
  }

  template <Element kElement, int kWidth>
  RAPT_SHARED void run(int64_t item, ThreadSlice thread) const {
    using Run = Neighbours<kElement, kWidth>;
    const int64_t key = item - q.count();
    const int64_t value = key - k.count();
    const WeightedRows& rows = key < 0 ? q : value < 0 ? k : v;
    const int64_t row = key < 0 ? item : value < 0 ? key : value;
    const int64_t from = rows.from.offset(row / rows.tokens, 0, row % rows.tokens);
    const int64_t to = rows.to.offset(row / rows.tokens, 0, row % rows.tokens);
    const auto dim = static_cast<uint32_t>(rows.dim);
    for (uint32_t place = thread.index * kWidth; place < rows.heads * dim;
         place += thread.count * kWidth) {
      const int64_t head = place / dim;
      const auto column = static_cast<int32_t>(place % dim);
      Run sum = Run::load(rows.from, from + head * rows.from.head_stride, column);
      const Run bias = Run::load(rows.weights, head * rows.weights.head_stride, column);
      for (int index = 0; index < kWidth; ++index) sum.set(index, sum.get(index) + bias.get(index));
      sum.store(rows.to, to + head * rows.to.head_stride, column);
    }
  }
};

// An item is one head of one token.
struct RmsNorm {
  static constexpr bool kNeedsRuns = false;
  WeightedRows q, k;

  RAPT_SHARED int64_t query_items() const { return q.count() * q.heads; }
  RAPT_SHARED int64_t items() const { return query_items() + k.count() * k.heads; }
  [[nodiscard]] int64_t item_elements() const { return q.dim; }
  [[nodiscard]] Element element() const { return q.to.element; }
  template <class Fits>
  [[nodiscard]] bool all_rows(const Fits& fits) const {
    return q.all_rows(fits) && k.all_rows(fits);
  }

  template <Element kElement, int kWidth>
  RAPT_SHARED void run(int64_t item, ThreadSlice thread) const {
    using Run = Neighbours<kElement, kWidth>;
    using Real = typename Run::Real;
    const WeightedRows& rows = item < query_items() ? q : k;
    if (item >= query_items()) item -= query_items();
    const int64_t head = item % rows.heads;
    const int64_t token = item / rows.heads % rows.tokens;
    const int64_t outer = item / rows.heads / rows.tokens;
    const int64_t from = rows.from.offset(outer, head, token);
    const int32_t first = thread.index * kWidth;
    const int32_t step = thread.count * kWidth;

    Real squares = 0;
    for (int32_t column = first; column < rows.dim; column += step) {
      const Run x = Run::load(rows.from, from, column);
      for (int index = 0; index < kWidth; ++index) squares += x.get(index) * x.get(index);
    }
    const Real factor = 1 / std::sqrt(sum_over_slice(squares) / static_cast<Real>(rows.dim) +
                                      static_cast<Real>(rows.epsilon));
    for (int32_t column = first; column < rows.dim; column += step) {
      Run x = Run::load(rows.from, from, column);
      const Run gain = Run::load(rows.weights, 0, column);
      for (int index = 0; index < kWidth; ++index)
        x.set(index, x.get(index) * factor * gain.get(index));
      x.store(rows.to, rows.to.offset(outer, head, token), column);
    }
  }
};

// Turns a padding mask into a bias, and adds it to another. An item is a row of the result.
struct PaddingBias {
  static constexpr bool kNeedsRuns = false;
  View to;
  int64_t outer = 0;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  View bias;  // optional
  double of_padding = 0;

  // Either flags, where one above 0 is no padding; or each sequence's end, and maybe its start.
  Integers flags;  // with a stride of 1, to index by `flag_strides`
  View flag_strides;
  Integers ends, starts;

  RAPT_SHARED int64_t items() const { return outer * heads * queries; }
  [[nodiscard]] int64_t item_elements() const { return keys; }
  [[nodiscard]] Element element() const { return to.element; }
  template <class Fits>
  [[nodiscard]] static bool all_rows(const Fits& /*fits*/) {
    return false;
  }

  template <Element kElement, int kWidth>
  RAPT_SHARED void run(int64_t item, ThreadSlice thread) const {
    using Real = typename Neighbours<kElement, 1>::Real;
    const int64_t query = item % queries;
    const int64_t head = item / queries % heads;
    const int64_t sequence = item / queries / heads;
    const int64_t start = starts ? starts[sequence] : 0;
    const int64_t end = ends ? ends[sequence] : keys;
    const int64_t flag_row = flag_strides.offset(sequence, 0, query);
    const int64_t bias_row = bias.offset(sequence, head, query);
    const int64_t to_row = to.offset(sequence, head, query);
    for (int64_t key = thread.index; key < keys; key += thread.count) {
      const bool valid =
          flags ? flags[flag_row + key * flag_strides.dim_stride] > 0 : start <= key && key < end;
      Real sum = valid ? 0 : static_cast<Real>(of_padding);
      if (bias.data != nullptr)
        sum += load_real<Real>(bias.data, bias.element, bias_row + key * bias.dim_stride);
      store_real(to.data, kElement, to_row + key, sum);
    }
  }
};

}  // namespace rapt::core
