// What happens to a row's scores between the two matmuls, and how the row is finished.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/softmax.hpp"
#include "core/sparse.hpp"

namespace rapt::core {

// ALiBi distances are measured from the visible key nearest to the query. The rest of the distance
// is the same for the whole row, and would only cost the scores their low bits; finish_row adds it.
RAPT_SHARED int32_t alibi_anchor(const Sequence& sequence, int32_t query) {
  const Range seen = sequence.seen_by(query);
  return static_cast<int32_t>(clamp<int64_t>(query + sequence.q_offset, seen.begin, seen.end - 1));
}

// A finite bias stays finite, so that the lowest float64 does not turn into one that hides.
RAPT_SHARED float narrow_bias(double bias) {
  const auto narrow = static_cast<float>(bias);
  return std::abs(bias) < INFINITY ? clamp(narrow, -FLT_MAX, FLT_MAX) : narrow;
}

// What the mask adds to a score; -inf hides the key, whatever the score is.
template <class Real>
RAPT_SHARED Real mask_bias(const Mask& mask, int64_t offset) {
  if (sizeof(Real) < sizeof(double) && mask.element == Element::f64)
    return narrow_bias(static_cast<const double*>(mask.data)[offset]);
  if (mask.element != Element::boolean) return load_real<Real>(mask.data, mask.element, offset);
  return static_cast<const uint8_t*>(mask.data)[offset] != 0 ? Real{0} : Real{-INFINITY};
}

// Turns one row's dot products into scores, one at a time. Tuned kernels do the same in vectors.
template <class Real>
struct RowScorer {
  Range seen;
  int64_t mask_row = 0;
  int32_t anchor = 0;
  Real slope = 0;

  RowScorer() = default;
  RAPT_SHARED RowScorer(const Problem& problem, const Sequence& sequence, int32_t head,
                        int32_t query)
      : seen(seen_by(problem, sequence, query)),
        mask_row(problem.mask.offset(sequence.index, head, query)),
        anchor(alibi_anchor(sequence, query)),
        slope(problem.alibi_slopes ? problem.alibi_slopes.at<Real>(sequence.index, head) : 0) {}

  RAPT_SHARED Real score(const Problem& problem, Real dot, int64_t key) const {
    if (!seen.contains(key)) return -INFINITY;
    Real value = dot * static_cast<Real>(problem.scale);
    const auto cap = static_cast<Real>(problem.softcap);
    if (cap != 0) value = cap * std::tanh(value / cap);
    value -= slope * std::abs(static_cast<Real>(anchor - key));
    if (!problem.mask) return value;
    const Real bias = mask_bias<Real>(problem.mask, mask_row + key * problem.mask.dim_stride);
    return bias == -INFINITY ? bias : value + bias;
  }
};

// Called once for each row, after its splits are combined, so that the sink counts once.
template <class Real>
RAPT_SHARED RowResult<Real> finish_row(const Problem& problem, const Sequence& sequence,
                                       int32_t head, int32_t query, SoftmaxState<Real> state) {
  const Real sink = problem.sinks ? problem.sinks.at<Real>(0, head) : -INFINITY;
  if (state.empty()) return {0, sink};
  if (problem.alibi_slopes) {
    const int64_t rest = query + sequence.q_offset - alibi_anchor(sequence, query);
    state.row_max -=
        problem.alibi_slopes.at<Real>(sequence.index, head) * std::abs(static_cast<Real>(rest));
  }
  if (sink == -INFINITY) return normalize(state);
  const SoftmaxState<Real> total = state + SoftmaxState<Real>{sink, 1};
  return {state.rescale_to(total.row_max) / total.row_sum, total.row_max + std::log(total.row_sum)};
}

template <class Real>
RAPT_SHARED void store_lse(const Problem& problem, const Sequence& sequence, int32_t head,
                           int32_t query, Real lse) {
  if (problem.lse.data != nullptr)
    static_cast<Real*>(problem.lse.data)[query_offset(problem.lse, sequence, head, query)] = lse;
}

}  // namespace rapt::core
