// A problem for the CPU routines: the tensors of a shape, with random values and NaN between them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "cpu_shapes.hpp"

namespace rapt::testing {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Starts full of NaN.
struct Tensor {
  std::vector<uint8_t> bytes;
  core::View view;

  Tensor() = default;
  Tensor(Element element, int64_t outer, int64_t heads, int64_t tokens, int64_t dims,
         bool token_major = false, int64_t dim_stride = 1) {
    const int64_t row = dims * dim_stride;
    bytes.assign(std::max<int64_t>(outer * heads * tokens * row, 1) * core::bytes_of(element),
                 0xFF);
    view = {bytes.data(),
            heads * tokens * row,
            token_major ? row : tokens * row,
            token_major ? heads * row : row,
            dim_stride,
            element};
  }
  Tensor(Tensor&&) = default;
  Tensor& operator=(Tensor&&) = default;

  void put_tokens_innermost(int64_t tokens, int64_t dims) {
    view.head_stride = tokens * dims;
    view.token_stride = 1;
    view.dim_stride = tokens;
  }

  [[nodiscard]] double get(int64_t row, int64_t dim) const {
    return core::load_real<double>(view.data, view.element, row + dim * view.dim_stride);
  }
  void set(int64_t row, int64_t dim, double value) const {
    core::store_real(view.data, view.element, row + dim * view.dim_stride, value);
  }
};

// From the formats' definitions.
inline double float8_value(uint8_t bits, Element element) {
  const int fraction_bits = element == Element::e4m3 ? 3 : 2;
  const int bias = element == Element::e4m3 ? 7 : 15;
  const int exponent = (bits & 0x7F) >> fraction_bits;
  const double fraction = std::ldexp(bits % (1 << fraction_bits), -fraction_bits);
  double value = std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - bias);
  if (exponent == 31) value = kInfinity;
  if ((bits & 0x7F) > (element == Element::e4m3 ? 0x7E : 0x7C)) value = std::nan("");
  return bits >= 0x80 ? -value : value;
}

// A sequence's outputs by (query, head, dim) and LSEs by (query, head).
struct Result {
  std::vector<double> out;
  std::vector<double> lse;
};

class Case {
 public:
  core::Problem problem;

  explicit Case(Shape shape) : shape_(std::move(shape)) {
    problem.batch = static_cast<int32_t>(shape_.sequences.size());
    problem.q_heads = shape_.kv_heads * shape_.group;
    problem.kv_heads = shape_.kv_heads;
    problem.qk_dim = shape_.qk_dim;
    problem.v_dim = shape_.v_dim;
    problem.left = shape_.left;
    problem.right = shape_.right;
    problem.bottom_right = shape_.bottom_right;
    problem.q_offset = shape_.q_offset;
    problem.scale = shape_.scale;
    problem.softcap = shape_.softcap;
    problem.num_splits = shape_.num_splits;
    problem.batch_invariant = shape_.batch_invariant;
    for (int32_t head = 0; head < problem.q_heads; ++head)
      head_values_.push_back(0.25F / static_cast<float>(head + 1));
    if (shape_.alibi) problem.alibi_slopes = {head_values_.data(), 0, 1};
    if (shape_.sinks) problem.sinks = {head_values_.data(), 0, 1};
    lay_out();
    choose_keys();
    for (int32_t index = 0; index < problem.batch; ++index) fill(index);
  }

  // Rows of a dense tensor's padding are included where `padding` is set.
  [[nodiscard]] Result actual(int32_t index, bool padding = true) const {
    Result result;
    for (int32_t query = 0; query < (padding ? rows_of(index) : q_lens_[index]); ++query) {
      for (int32_t head = 0; head < problem.q_heads; ++head) {
        for (int32_t dim = 0; dim < shape_.v_dim; ++dim)
          result.out.push_back(out_.get(query_row(out_, index, head, query), dim));
        result.lse.push_back(lse_.get(query_row(lse_, index, head, query), 0));
      }
    }
    return result;
  }

  [[nodiscard]] const Shape& shape() const { return shape_; }

  [[nodiscard]] int32_t rows_of(int32_t index) const {
    return shape_.queries == Storage::dense ? static_cast<int32_t>(problem.queries.capacity)
                                            : q_lens_[index];
  }

  // A head's sink, and its ALiBi slope.
  [[nodiscard]] double head_value(int32_t head) const { return head_values_[head]; }

  // A row of q, and after it that of any qv.
  [[nodiscard]] std::vector<double> q_values(int32_t index, int32_t head, int32_t query) const {
    std::vector<double> q(shape_.qk_dim);
    for (int32_t dim = 0; dim < shape_.qk_dim; ++dim)
      q[dim] = q_.get(query_row(q_, index, head, query), dim);
    for (int32_t dim = 0; dim < shape_.v_dim && shape_.qv; ++dim)
      q.push_back(qv_.get(query_row(qv_, index, head, query), dim));
    return q;
  }

  [[nodiscard]] const double* k_values(int32_t index, int32_t head, int32_t key) const {
    return k_.values.data() + key_number(index, head / shape_.group, key) * shape_.qk_dim;
  }

  [[nodiscard]] const double* v_values(int32_t index, int32_t head, int32_t key) const {
    if (shape_.v_inside_k) return k_values(index, head, key);
    return v_.values.data() + key_number(index, head / shape_.group, key) * shape_.v_dim;
  }

  // What the mask adds to a score.
  [[nodiscard]] double bias(int32_t index, int32_t head, int32_t query, int32_t key) const {
    if (shape_.masking == Masking::none) return 0;
    const int64_t row = mask_.view.offset(index, head, query);
    if (shape_.masking == Masking::bias) return mask_.get(row, key);
    return mask_.bytes[row + int64_t{key} * shape_.dim_stride] != 0 ? 0 : -kInfinity;
  }

  // Whether the query's range and list allow the key.
  [[nodiscard]] bool is_chosen(int32_t index, int32_t kv_head, int32_t query, int32_t key) const {
    const bool packed = shape_.queries == Storage::packed;
    const int64_t queries = problem.queries.capacity;
    const int64_t outer = packed ? 0 : index;
    const int64_t row = packed ? q_offsets_[index] + query : query;
    const int64_t range = (outer * queries + row) * 2;
    if (shape_.ranges && (key < ranges_[range] || key >= ranges_[range + 1])) return false;
    if (shape_.list_length < 0) return true;
    const int64_t list = (outer * problem.kv_heads + kv_head) * queries + row / shape_.list_rows;
    const auto first = lists_.begin() + list * shape_.list_length;
    return std::count(first, first + shape_.list_length, key / shape_.list_keys) > 0;
  }

 private:
  [[nodiscard]] int64_t query_row(const Tensor& tensor, int32_t index, int32_t head,
                                  int32_t query) const {
    return shape_.queries == Storage::dense
               ? tensor.view.offset(index, head, query)
               : tensor.view.offset(0, head, q_offsets_[index] + query);
  }

  // The outer index and the token at which a key is stored.
  [[nodiscard]] std::pair<int32_t, int32_t> key_place(int32_t index, int32_t key) const {
    if (shape_.keys == Storage::dense) return {index, key};
    if (shape_.keys == Storage::packed) return {0, kv_offsets_[index] + key};
    return {table_[index * problem.pages.sequence_stride + key / shape_.page_size],
            key % shape_.page_size};
  }

  // K or V, with the values that its valid rows stand for.
  struct Cache {
    Tensor stored;
    Tensor scales;
    std::vector<double> values;  // by key_number and dim
  };

  void make_scales(Cache& cache, core::Operand& operand, Scaling scaling, int64_t outer,
                   int64_t tokens, int32_t dims) const {
    if (scaling == Scaling::none) return;
    std::mt19937 random(shape_.sequences[0].seed + dims);
    if (scaling == Scaling::per_head) {
      cache.scales = Tensor(Element::f32, problem.batch, problem.kv_heads, 1, 1);
      for (int32_t at = 0; at < problem.batch * problem.kv_heads; ++at)
        cache.scales.set(at, 0, std::uniform_real_distribution(0.3, 1.5)(random));
    } else {
      const bool by_dims = scaling == Scaling::blocks_of_dims;
      cache.scales =
          Tensor(Element::boolean, outer, problem.kv_heads, by_dims ? tokens : tokens / 32 + 1,
                 by_dims ? dims / 32 + 1 : dims, shape_.token_major);
      for (uint8_t& bits : cache.scales.bytes) bits = 125 + random() % 3;
    }
    operand.scaling = scaling;
    operand.scales = cache.scales.view;
  }

  void fill_key(Cache& cache, Quantization quantization, int32_t dims, int32_t index, int32_t head,
                int32_t key, std::mt19937& random) {
    const auto [outer, token] = key_place(index, key);
    const int64_t row = cache.stored.view.offset(outer, head, token);
    const core::View& scales = cache.scales.view;
    double* values = cache.values.data() + key_number(index, head, key) * dims;
    std::normal_distribution<double> normal;
    for (int32_t dim = 0; dim < dims; ++dim) {
      if (quantization.scaling == Scaling::none) {
        cache.stored.set(row, dim, normal(random));
        values[dim] = cache.stored.get(row, dim);
        continue;
      }
      const uint8_t bits = (random() & 0x80) | random() % 0x44;  // under 4
      cache.stored.bytes[row + int64_t{dim} * shape_.dim_stride] = bits;
      values[dim] = float8_value(bits, quantization.element);
      if (quantization.scaling == Scaling::per_head) {
        values[dim] *= cache.scales.get(scales.offset(index, head, 0), 0);
      } else {
        const int64_t at = quantization.scaling == Scaling::blocks_of_dims
                               ? scales.offset(outer, head, token) + dim / 32
                               : scales.offset(outer, head, token / 32) + dim;
        values[dim] = std::ldexp(values[dim], cache.scales.bytes[at] - 127);
      }
    }
  }

  [[nodiscard]] int64_t key_number(int32_t index, int32_t head, int32_t key) const {
    return int64_t{kv_offsets_[index] + key} * problem.kv_heads + head;
  }

  core::Tokens place(Storage storage, const std::vector<int32_t>& lens,
                     std::vector<int32_t>& offsets) const {
    offsets = {shape_.spare};
    for (const int32_t length : lens) offsets.push_back(offsets.back() + length + shape_.spare);
    if (storage == Storage::packed)
      return {storage, offsets.back(), {lens.data(), 1}, {offsets.data(), 1}};
    return {
        storage, *std::max_element(lens.begin(), lens.end()) + shape_.spare, {lens.data(), 1}, {}};
  }

  void lay_out() {
    for (const Lengths& lengths : shape_.sequences) {
      q_lens_.push_back(lengths.queries);
      kv_lens_.push_back(lengths.keys);
      kv_starts_.push_back(lengths.start);
    }
    problem.kv_starts = {kv_starts_.data(), 1};
    problem.queries = place(shape_.queries, q_lens_, q_offsets_);
    problem.keys = place(shape_.keys, kv_lens_, kv_offsets_);
    int64_t key_outer = shape_.keys == Storage::dense ? problem.batch : 1;
    int64_t key_tokens = problem.keys.capacity;
    if (shape_.keys == Storage::paged) {
      const int64_t width = key_tokens / shape_.page_size + 1;
      table_.resize(width * problem.batch);
      std::iota(table_.begin(), table_.end(), 0);
      std::shuffle(table_.begin(), table_.end(), std::mt19937(shape_.sequences[0].seed));
      problem.pages = {
          {table_.data(), 1}, width, shape_.page_size, static_cast<int32_t>(table_.size())};
      problem.keys.capacity = width * shape_.page_size;
      key_outer = problem.pages.pool_pages;
      key_tokens = shape_.page_size;
    }
    const auto make = [&](Tensor& tensor, core::View& view, Element element, bool of_keys,
                          int32_t dims) {
      const bool packed = (of_keys ? shape_.keys : shape_.queries) == Storage::packed;
      tensor = Tensor(element, of_keys ? key_outer : (packed ? 1 : problem.batch),
                      of_keys ? problem.kv_heads : problem.q_heads,
                      of_keys ? key_tokens : problem.queries.capacity, dims, shape_.token_major,
                      shape_.dim_stride);
      if (packed) tensor.view.outer_stride = 0;
      view = tensor.view;
    };
    make(q_, problem.q, shape_.element, false, shape_.qk_dim);
    const auto make_cache = [&](Cache& cache, core::Operand& operand, Quantization quantization,
                                int32_t dims, bool tokens_innermost) {
      const bool unscaled = quantization.scaling == Scaling::none;
      make(cache.stored, operand, unscaled ? shape_.element : quantization.element, true, dims);
      if (unscaled && tokens_innermost) {
        cache.stored.put_tokens_innermost(key_tokens, dims);
        static_cast<core::View&>(operand) = cache.stored.view;
      }
      make_scales(cache, operand, quantization.scaling, key_outer, key_tokens, dims);
      cache.values.resize(key_number(problem.batch, 0, 0) * dims);
    };
    make_cache(k_, problem.k, shape_.k_coding, shape_.qk_dim, shape_.k_tokens_innermost);
    make_cache(v_, problem.v, shape_.v_coding, shape_.v_dim, shape_.v_tokens_innermost);
    if (shape_.v_inside_k) problem.v = problem.k;
    if (shape_.qv) make(qv_, problem.qv, shape_.element, false, shape_.v_dim);
    make(out_, problem.out, shape_.out, false, shape_.v_dim);
    make(lse_, problem.lse, shape_.element == Element::f64 ? Element::f64 : Element::f32, false, 1);
    if (shape_.masking == Masking::none) return;
    const Element bias = shape_.token_major ? shape_.element : Element::f32;
    mask_ = Tensor(shape_.masking == Masking::bias ? bias : Element::boolean, problem.batch,
                   problem.q_heads, problem.queries.capacity, problem.keys.capacity, false,
                   shape_.dim_stride);
    if (shape_.masking != Masking::bias) mask_.view.head_stride = 0;
    if (shape_.masking == Masking::padding) mask_.view.token_stride = 0;
    static_cast<core::View&>(problem.mask) = mask_.view;
  }

  // Each query has a list for each KV head, and a range, whether or not the problem is given them.
  void choose_keys() {
    std::mt19937 random(shape_.sequences[0].seed);
    const bool packed = shape_.queries == Storage::packed;
    const int64_t queries = problem.queries.capacity;
    const int64_t outer = packed ? 1 : problem.batch;
    const int32_t longest = *std::max_element(kv_lens_.begin(), kv_lens_.end());
    if (shape_.ranges) {
      ranges_.resize(outer * queries * 2 + 1);
      for (size_t at = 0; at < ranges_.size(); ++at)
        ranges_[at] = static_cast<int32_t>(random() % (longest + 1) + at % 2 * longest / 2) - 3;
      problem.ranges = {{ranges_.data(), 1}, packed ? 0 : queries * 2, 2};
    }
    if (shape_.list_length < 0) return;
    const int32_t length = shape_.list_length;
    std::vector<int32_t> entries(std::max(longest / shape_.list_keys + 3, length));
    std::iota(entries.begin(), entries.end(), -1);
    lists_.reserve(1);  // so that empty lists have an address
    for (int64_t list = 0; list < outer * problem.kv_heads * queries; ++list) {
      std::shuffle(entries.begin(), entries.end(), random);
      lists_.insert(lists_.end(), entries.begin(), entries.begin() + length);
    }
    problem.lists = {{lists_.data(), 1},
                     packed ? 0 : problem.kv_heads * queries * length,
                     queries * length,
                     length,
                     length,
                     shape_.list_rows,
                     shape_.list_keys};
  }

  void fill(int32_t index) {
    const Lengths lengths = shape_.sequences[index];
    std::mt19937 random(lengths.seed);
    std::normal_distribution<double> normal;
    for (int32_t head = 0; head < problem.kv_heads; ++head) {
      for (int32_t key = lengths.start; key < lengths.keys; ++key) {
        fill_key(k_, shape_.k_coding, shape_.qk_dim, index, head, key, random);
        fill_key(v_, shape_.v_coding, shape_.v_dim, index, head, key, random);
      }
    }
    for (int32_t head = 0; head < problem.q_heads; ++head) {
      for (int32_t query = 0; query < lengths.queries; ++query) {
        for (int32_t dim = 0; dim < shape_.qk_dim; ++dim)
          q_.set(query_row(q_, index, head, query), dim, normal(random));
        for (int32_t dim = 0; dim < shape_.v_dim && shape_.qv; ++dim)
          qv_.set(query_row(qv_, index, head, query), dim, normal(random));
        const int64_t row = mask_.view.offset(index, head, query);
        for (int32_t key = 0; key < lengths.keys && problem.mask; ++key) {
          bool shown = random() % 4 != 0;
          if (shape_.masking == Masking::padding) shown = key >= lengths.keys / 3;
          if (shape_.masking == Masking::blocks) shown = (key / 150 + query / 30) % 2 == 0;
          if (shape_.masking == Masking::bias) {
            mask_.set(row, key, shown ? normal(random) : -kInfinity);
          } else {
            mask_.bytes[row + int64_t{key} * shape_.dim_stride] = shown ? 1 : 0;
          }
        }
      }
    }
  }

  Shape shape_;
  Cache k_, v_;
  Tensor q_, qv_, out_, lse_, mask_;
  std::vector<int32_t> q_lens_, kv_lens_, kv_starts_, q_offsets_, kv_offsets_, table_;
  std::vector<int32_t> lists_, ranges_;
  std::vector<float> head_values_;
};

}  // namespace rapt::testing
