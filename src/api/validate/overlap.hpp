// Whether strided tensors share memory. Views that interleave without touching do not.
#pragma once

#include "api/validate/tensor.hpp"

namespace rapt::api {

// Exact for anything made by slicing, transposing and broadcasting. The general question is
// NP-complete, so strides contrived to defeat a bounded search are given the benefit of the doubt.
bool overlap(const Tensor& a, const Tensor& b);
bool overlaps_itself(const Tensor& tensor);

}  // namespace rapt::api
