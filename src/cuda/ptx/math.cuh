// Special functions and 16-bit packing.
#pragma once

#include "core/formats.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda::ptx {

RAPT_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RAPT_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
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

}  // namespace rapt::cuda::ptx
