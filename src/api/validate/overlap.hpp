// Whether strided tensors share memory. Views that interleave without touching do not.
#pragma once

#include "api/validate/tensor.hpp"

namespace rapt::api {

// For tensors whose ranges of addresses meet. Exact for anything made by slicing, transposing and
// broadcasting. The general question is NP-complete, so strides contrived to defeat a bounded
// search are given the benefit of the doubt.
bool elements_overlap(const Tensor& a, const Tensor& b);

// Inline, since each call asks this of many pairs, and nearly all end at the ranges.
inline bool overlap(const Tensor& a, const Tensor& b) {
  return a.low() < b.high() && b.low() < a.high() && !a.empty() && !b.empty() &&
         elements_overlap(a, b);
}

bool overlaps_itself(const Tensor& tensor);

}  // namespace rapt::api
