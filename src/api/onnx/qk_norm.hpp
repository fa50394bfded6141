// The RMS norms that GroupQueryAttention and PagedAttention may apply to each head of q and k.
#pragma once

#include <cmath>
#include <utility>

#include "api/onnx/steps.hpp"

namespace rapt::api::onnx {

// `weights` has a vector for each head, `head_stride` elements apart, from element `first` on.
inline core::WeightedRows weighted_rows(const Heads& from, const Heads& to, const Tensor& weights,
                                        int64_t first, int64_t head_stride) {
  const Extents& extents = from.extents;
  const int64_t step = weights.stride(0);
  const Heads vectors{{weights.data(), 0, head_stride * step, 0, step, weights.element()}, extents};
  return {{from.view, to.view, static_cast<int32_t>(extents.dim)},
          vectors.some_dims(first, extents.dim).view,
          extents.outer,
          extents.tokens,
          static_cast<int32_t>(extents.heads)};
}

struct QkNorm {
  const Tensor &q_weight, &k_weight;
  double q_epsilon, k_epsilon;  // 0 for the default

  void check(const Tensor& query, int64_t dim) const {
    if (!q_weight && !k_weight) return;
    q_weight.require_given(" with k_norm_weight");
    k_weight.require_given(" with q_norm_weight");
    for (const Tensor* weight : {&q_weight, &k_weight}) {
      weight->require_type_of(query);
      weight->require_shape({1, {dim}}, "(D,)");
    }
    for (const double epsilon : {q_epsilon, k_epsilon}) {
      if (!std::isfinite(epsilon) || epsilon < 0)
        bad_value("a norm's epsilon is ", epsilon, "; it needs a finite number above 0");
    }
  }

  // Replaces q and k by what the norms make of them.
  void plan(Steps& steps, Heads& q, Heads& k) const {
    if (!q_weight) return;
    const auto normalized = [&](Heads& heads, const Tensor& weight, double epsilon) {
      const Heads to = steps.scratch(heads.view.element, heads.extents);
      core::WeightedRows rows = weighted_rows(std::exchange(heads, to), to, weight, 0, 0);
      rows.epsilon = epsilon != 0 ? epsilon : 1e-6;
      return rows;
    };
    steps.before_append.emplace_back(
        core::RmsNorm{normalized(q, q_weight, q_epsilon), normalized(k, k_weight, k_epsilon)});
  }
};

}  // namespace rapt::api::onnx
