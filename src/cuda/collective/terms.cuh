// The A operand of a warp's matmuls: one 16-bit term, or a high and a low one for
// InputPath::two_terms.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda {

template <class V>
struct Terms {
  static constexpr bool kTwo = V::kInputPath == InputPath::two_terms;

  uint32_t high[4];
  uint32_t low[4];

  RAPT_DEVICE void set(int i, float2 pair) {
    high[i] = kTwo ? ptx::truncate_to_bf16(pair) : ptx::pack<V::kOperand>(pair.x, pair.y);
    if constexpr (kTwo) low[i] = ptx::rest_in_bf16(pair);
  }

  // Converts `high`, which holds pairs of the variant's own element, into the terms.
  RAPT_DEVICE void make_terms() {
    if constexpr (kTwo) {
#pragma unroll
      for (int i = 0; i < 4; ++i) set(i, ptx::unpack_f16(high[i]));
    }
  }

  // product (16 x 8) += this * b
  RAPT_DEVICE void multiply(float* product, const uint32_t* b) const {
    ptx::mma<V::kOperand>(product, high, b);
    if constexpr (kTwo) ptx::mma<V::kOperand>(product, low, b);
  }
};

}  // namespace rapt::cuda
