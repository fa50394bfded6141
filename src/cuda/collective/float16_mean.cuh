// A weighted mean of float16 values fits float16. But P is rounded for the matmul and not for the
// row sum, which can push a mean of the largest values just past the type's range.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace rapt::cuda {

// `factor`, lowered by no more than that rounding if `largest` times it would become infinite.
template <class Real>
RAPT_DEVICE Real keep_mean_in_float16(Real factor, float largest) {
  constexpr float kLargest = 65504;
  constexpr float kMostRounded = kLargest * (1 + 0x1p-8F);
  const Real mean = largest * factor;
  return mean > kLargest && mean < kMostRounded ? __fdividef(kLargest, largest) : factor;
}

}  // namespace rapt::cuda
