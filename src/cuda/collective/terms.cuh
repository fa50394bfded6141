// The A operand of a warp's matmuls, in as many terms as its variant needs.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda {

template <class V>
struct Terms {
  static constexpr bool kTwo = V::kInputs == Inputs::two_terms;

  uint32_t high[4];
  uint32_t low[4];

  RAPT_DEVICE void set(int i, float2 pair) {
    high[i] = kTwo ? ptx::truncate_to_bf16(pair) : ptx::pack<V::kOperand>(pair.x, pair.y);
    if constexpr (kTwo) low[i] = ptx::rest_in_bf16(pair);
  }

  // Once `high` holds pairs of the variant's own element.
  RAPT_DEVICE void spread() {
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
