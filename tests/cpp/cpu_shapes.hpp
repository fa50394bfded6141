// The sizes, layouts and options of a problem for the CPU routines, and random draws of them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "core/problem.hpp"

namespace rapt::testing {

using core::Element;
using core::Scaling;
using core::Storage;

// How K or V is stored, if in 8 bits.
struct Quantization {
  Element element = Element::e4m3;
  Scaling scaling = Scaling::none;
};

struct Lengths {
  int32_t queries = 1;
  int32_t keys = 1;
  int32_t start = 0;
  uint32_t seed = 0;  // of the sequence's values, wherever it is stored
};

enum class Masking : uint8_t { none, padding, scattered, blocks, bias };

struct Shape {
  Element element = Element::f32;
  Element out = Element::f32;
  int32_t kv_heads = 1;
  int32_t group = 1;
  int32_t qk_dim = 64;
  int32_t v_dim = 64;
  std::vector<Lengths> sequences;
  Storage queries = Storage::dense;
  Storage keys = Storage::dense;
  int32_t spare = 0;  // unused tokens after the longest sequence, or between packed ones
  int32_t page_size = 16;
  bool token_major = false;
  int32_t dim_stride = 1;
  bool k_tokens_innermost = false;  // for a k that is not quantised
  bool v_tokens_innermost = false;
  int64_t left = core::kOpenWindow;
  int64_t right = core::kOpenWindow;
  bool bottom_right = true;
  int64_t q_offset = 0;
  double scale = 0.125;
  double softcap = 0;
  Masking masking = Masking::none;
  bool alibi = false;
  bool sinks = false;
  int32_t num_splits = 0;
  bool batch_invariant = false;
  Quantization k_coding{};
  Quantization v_coding{};
  bool v_inside_k = false;  // for a v_dim of at most qk_dim
  bool qv = false;
  bool ranges = false;
  int32_t list_length = -1;  // -1 for no lists
  int32_t list_rows = 1;
  int32_t list_keys = 1;
};

inline Shape random_shape(uint32_t seed, Element element) {
  std::mt19937 random(seed);
  const auto between = [&](int32_t low, int32_t high) {
    return low + static_cast<int32_t>(random() % (high - low + 1));
  };
  const auto one_in = [&](int32_t count) { return between(1, count) == 1; };
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  Shape shape;
  shape.element = element;
  shape.out = one_in(4) ? Element::f64 : element;
  shape.kv_heads = between(1, 3);
  shape.group = pick({1, 1, 2, 3, 4, 5, 6, 7, 8, 24});
  shape.qk_dim = pick({0, 1, 7, 16, 32, 46, 64, 80, 96});
  shape.v_dim = one_in(2) ? shape.qk_dim : pick({0, 1, 9, 32, 48, 72, 128, 240});
  for (int32_t count = between(1, 3); count > 0; --count) {
    const int32_t keys = between(0, pick({3, 40, 140, 420}));
    shape.sequences.push_back({between(0, pick({1, 4, 20, 450 / shape.group})), keys,
                               one_in(4) ? between(0, keys) : 0, static_cast<uint32_t>(random())});
  }
  shape.queries = pick({Storage::dense, Storage::packed});
  shape.keys = one_in(3) ? Storage::paged : shape.queries;
  shape.spare = pick({0, 5});
  shape.page_size = pick({1, 3, 16, 200});
  shape.token_major = one_in(2);
  shape.dim_stride = one_in(5) ? 2 : 1;
  if (one_in(3)) shape.left = between(0, 200);
  if (one_in(2)) shape.right = one_in(3) ? between(1, 50) : 0;
  shape.bottom_right = !one_in(3);
  shape.q_offset = between(-20, 200);
  shape.scale = pick({1.0, 1.0, 1.0, 0.0, -1.0}) / std::sqrt(std::max(shape.qk_dim, 1));
  shape.softcap = pick({0.0, 0.0, 0.0, 1.5, 1e4});
  if (one_in(2)) shape.masking = static_cast<Masking>(between(1, 4));
  shape.alibi = one_in(4);
  shape.sinks = one_in(4);
  shape.num_splits = one_in(3) ? between(1, 5) : 0;
  shape.batch_invariant = one_in(4);
  shape.k_tokens_innermost = one_in(5);
  shape.v_tokens_innermost = one_in(shape.k_tokens_innermost ? 2 : 10);
  return shape;
}

// With some of qv, a v inside k, key lists and key ranges.
inline Shape random_sparse_shape(uint32_t seed, Element element) {
  Shape shape = random_shape(seed, element);
  std::mt19937 random(~seed);
  shape.qv = random() % 3 == 0;
  if (shape.qv) shape.scale *= std::sqrt((shape.qk_dim + 1.0) / (shape.qk_dim + shape.v_dim + 1));
  shape.v_inside_k = shape.v_dim <= shape.qk_dim && random() % 2 == 0;
  shape.ranges = random() % 3 == 0;
  shape.alibi = shape.alibi && element == Element::f64;  // far keys' biases cost float32 its bound
  if (random() % 3 == 0) return shape;
  const std::array sizes{1, 1, 3, 64};
  shape.list_rows = shape.queries == Storage::packed ? 1 : sizes[random() % sizes.size()];
  shape.list_keys = sizes[random() % sizes.size()];
  shape.list_length = static_cast<int32_t>(random() % (400 / shape.list_keys));
  return shape;
}

}  // namespace rapt::testing
