// Combining results over disjoint keys, each given as an output and its LSE.
#pragma once

#include "core/scores.hpp"

namespace rapt::core {

// A result over some of the keys.
struct Partial {
  View out;
  View lse;
};

struct RowPlace {
  int64_t outer = 0;
  int64_t head = 0;
  int64_t token = 0;

  RAPT_SHARED int64_t in(const View& view) const { return view.offset(outer, head, token); }
};

// All outputs share one shape and type, and so do all LSEs.
struct Merge {
  int64_t outer = 0;
  int64_t heads = 0;
  int64_t tokens = 0;
  int32_t dim = 0;
  int64_t count = 0;
  const Partial* parts = nullptr;
  Partial result;

  RAPT_SHARED int64_t rows() const { return outer * heads * tokens; }
  RAPT_SHARED RowPlace place_of(int64_t row) const {
    const int64_t batch_head = row / tokens;
    return {batch_head / heads, batch_head % heads, row % tokens};
  }
  RAPT_SHARED bool needs_double() const {
    return result.out.element == Element::f64 || result.lse.element == Element::f64;
  }
};

// An empty partial's output means nothing, and must not be read into a result. Its LSE is -inf, or
// FlashAttention 2's +inf.
template <class Real>
RAPT_SHARED SoftmaxState<Real> state_of(const Partial& partial, RowPlace place) {
  const Real lse = load_real<Real>(partial.lse.data, partial.lse.element, place.in(partial.lse));
  return {lse, lse == -INFINITY || lse == INFINITY ? Real{0} : Real{1}};
}

template <class Real>
RAPT_SHARED SoftmaxState<Real> total_state(const Partial* parts, int64_t count, RowPlace place) {
  SoftmaxState<Real> total;
  for (int64_t index = 0; index < count; ++index)
    total = total + state_of<Real>(parts[index], place);
  return total;
}

// What to multiply a partial's output by.
template <class Real>
RAPT_SHARED Real merge_factor(SoftmaxState<Real> partial, SoftmaxState<Real> total) {
  return partial.rescale_to(total.row_max) / total.row_sum;
}

template <class Real>
RAPT_SHARED void store_merged_lse(const View& lse, RowPlace place, SoftmaxState<Real> total) {
  const Real value = total.empty() ? Real{-INFINITY} : total.row_max + std::log(total.row_sum);
  store_real(lse.data, lse.element, place.in(lse), value);
}

// Calls body.template operator()<E, Real>() with the outputs' type and the type to add in.
template <class Body>
void with_merge_types(const Merge& merge, const Body& body) {
  const auto in_either_width = [&]<Element E>() {
    if (merge.needs_double()) return body.template operator()<E, double>();
    return body.template operator()<E, float>();
  };
  switch (merge.result.out.element) {
    case Element::f64: return body.template operator()<Element::f64, double>();
    case Element::f32: return in_either_width.template operator()<Element::f32>();
    case Element::f16: return in_either_width.template operator()<Element::f16>();
    default: return in_either_width.template operator()<Element::bf16>();
  }
}

}  // namespace rapt::core
