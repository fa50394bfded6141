// The float64 result of a case, which shares no code with the CPU routines.
#pragma once

#include "cpu_cases.hpp"

namespace rapt::testing {

class ReferenceRow {
 public:
  ReferenceRow(const Case& given, int32_t index, int32_t head, int32_t query)
      : case_(given),
        shape_(given.shape()),
        lengths_(shape_.sequences[index]),
        index_(index),
        head_(head),
        query_(query),
        q_(given.q_values(index, head, query)) {}

  void append_to(Result& result) const {
    std::vector<double> scores(lengths_.keys);
    for (int32_t key = 0; key < lengths_.keys; ++key) scores[key] = score(key);
    scores.push_back(shape_.sinks ? case_.head_value(head_) : -kInfinity);
    const double row_max = *std::max_element(scores.begin(), scores.end());
    double sum = 0;
    for (const double value : scores) sum += value == -kInfinity ? 0 : std::exp(value - row_max);
    result.lse.push_back(row_max + std::log(sum));
    const size_t first = result.out.size();
    result.out.resize(first + shape_.v_dim);
    for (int32_t key = 0; key < lengths_.keys; ++key) {
      if (scores[key] == -kInfinity) continue;
      const double probability = std::exp(scores[key] - row_max) / sum;
      const double* v = case_.v_values(index_, head_, key);
      for (int32_t dim = 0; dim < shape_.v_dim; ++dim)
        result.out[first + dim] += probability * v[dim];
    }
  }

 private:
  [[nodiscard]] double score(int32_t key) const {
    const int64_t position =
        query_ + (shape_.bottom_right ? lengths_.keys - lengths_.queries : shape_.q_offset);
    if (query_ >= lengths_.queries || key < lengths_.start || key < position - shape_.left ||
        key > position + shape_.right ||
        !case_.is_chosen(index_, head_ / shape_.group, query_, key))
      return -kInfinity;
    const auto qv = q_.begin() + shape_.qk_dim;
    const double latent = std::inner_product(qv, q_.end(), case_.v_values(index_, head_, key), 0.0);
    double value = std::inner_product(q_.begin(), qv, case_.k_values(index_, head_, key), latent) *
                   shape_.scale;
    if (shape_.softcap != 0) value = shape_.softcap * std::tanh(value / shape_.softcap);
    if (shape_.alibi)
      value -= case_.head_value(head_) * std::abs(static_cast<double>(position - key));
    return value + case_.bias(index_, head_, query_, key);
  }

  const Case& case_;
  const Shape& shape_;
  Lengths lengths_;
  int32_t index_, head_, query_;
  std::vector<double> q_;
};

inline Result reference(const Case& given, int32_t index) {
  Result result;
  for (int32_t query = 0; query < given.rows_of(index); ++query)
    for (int32_t head = 0; head < given.problem.q_heads; ++head)
      ReferenceRow(given, index, head, query).append_to(result);
  return result;
}

}  // namespace rapt::testing
