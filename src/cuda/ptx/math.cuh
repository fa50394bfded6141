// Special functions and 16-bit packing.
#pragma once

#include "core/formats/elements.hpp"
#include "cuda/ptx/warp.cuh"

namespace rapt::cuda::ptx {

RAPT_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RAPT_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// score + bias, but -inf wherever the bias is, even if the score is NaN.
RAPT_DEVICE float add_bias(float score, float bias) {
  asm("{.reg .pred hides; setp.eq.f32 hides, %1, 0fFF800000; @hides mov.f32 %0, 0f00000000;"
      " add.rn.f32 %0, %0, %1;}"
      : "+f"(score)
      : "f"(bias));
  return score;
}

template <core::Element E>
RAPT_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (E == core::Element::bf16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

RAPT_DEVICE uint32_t pack_as(core::Element element, float low, float high) {
  return element == core::Element::f16 ? pack<core::Element::f16>(low, high)
                                       : pack<core::Element::bf16>(low, high);
}

}  // namespace rapt::cuda::ptx
