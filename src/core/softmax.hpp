// The state of the online softmax for one row, and how two such states merge.
#pragma once

#include <cmath>

#include "core/portable.hpp"

namespace rapt::core {

// The online softmax over some keys: row_sum = the sum of exp(score - row_max). row_max need only
// be near the largest score. A row sum of 0 means no visible key; the row max and the O accumulator
// then mean nothing.
template <class Real>
struct SoftmaxState {
  Real row_max = 0;
  Real row_sum = 0;

  RAPT_SHARED bool empty() const { return row_sum == 0; }

  // The rescale factor that refers this row sum, and its O accumulator, to a row max no lower.
  RAPT_SHARED Real rescale_to(Real new_max) const {
    return empty() ? 0 : std::exp(row_max - new_max);
  }

  RAPT_SHARED SoftmaxState operator+(const SoftmaxState& other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    const Real high = greater(row_max, other.row_max);
    return {high, row_sum * rescale_to(high) + other.row_sum * other.rescale_to(high)};
  }
};

template <class Real>
struct RowResult {
  Real factor = 0;  // output = O accumulator * factor, or zeros for an empty row
  Real lse = 0;
};

// For a row that sees a key, and has neither a sink nor ALiBi.
template <class Real>
RAPT_SHARED RowResult<Real> normalize(SoftmaxState<Real> state) {
  return {1 / state.row_sum, state.row_max + std::log(state.row_sum)};
}

}  // namespace rapt::core
