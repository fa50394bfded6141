// The warp-wide tensor-core instruction of sm_80 and later.
#pragma once

#include "core/formats/elements.hpp"
#include "cuda/ptx/warp.cuh"

namespace rapt::cuda::ptx {

#define RAPT_MMA(type)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d (16 x 8) += a (16 x 16) * b (16 x 8)
template <core::Element E>
RAPT_DEVICE void mma(float* d, const uint32_t* a, const uint32_t* b) {
  if constexpr (E == core::Element::bf16)
    RAPT_MMA("bf16");
  else
    RAPT_MMA("f16");
}

#undef RAPT_MMA

}  // namespace rapt::cuda::ptx
