// SM120's block-scaled tensor-core instruction, and an emulation of it for sm_90.
#pragma once

#include "core/formats/float8.hpp"
#include "cuda/ptx/convert.cuh"

namespace rapt::cuda::ptx {

// A register of E8M0 scales, and which of its bytes counts.
struct ScaleByte {
  uint32_t word;
  uint16_t byte;
};

#define RAPT_FOR_ELEMENTS(instruction)                                  \
  if constexpr (A == core::Element::e4m3 && B == core::Element::e4m3) { \
    instruction("e4m3.e4m3");                                           \
  } else if constexpr (A == core::Element::e4m3) {                      \
    instruction("e4m3.e5m2");                                           \
  } else if constexpr (B == core::Element::e4m3) {                      \
    instruction("e5m2.e4m3");                                           \
  } else {                                                              \
    instruction("e5m2.e5m2");                                           \
  }

#define RAPT_SCALED(types)                                                                    \
  asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32." types \
      ".f32.ue8m0 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {%11,0}, %12, "  \
      "{%13,0};"                                                                              \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scale.word),  \
        "h"(a_scale.byte), "r"(b_scale.word), "h"(b_scale.byte))

#define RAPT_UNSCALED(types)                                       \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                 \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// The emulation. The PTX manual gives the unscaled FP8 instruction the same fragments, and names
// the one lane that each scale comes from, so a caller that fills the wrong lanes fails here too.
// Inlined, it would take several times as long to compile.
template <core::Element A, core::Element B>
__device__ __noinline__ float4 block_scaled_product(uint4 a, uint32_t a_scale, uint2 b,
                                                    uint32_t b_scale) {
  float4 d{};
  RAPT_FOR_ELEMENTS(RAPT_UNSCALED)
  // In float64, which holds the product of any two scales.
  const auto factor_in = [](int lane, uint32_t own) {
    const int scale = static_cast<int>(__shfl_sync(kWholeWarp, own, lane) & 0xFF);
    constexpr int kNanScale = 255;
    constexpr int kRebias = 1023 - int{kUnitScale};
    return __hiloint2double(scale == kNanScale ? INT32_MAX : (scale + kRebias) << 20, 0);
  };
  const auto scaled = [&](float product, int row, int column) {
    return static_cast<float>(product * factor_in(row % 8 * 4 + row / 8, a_scale) *
                              factor_in(column * 4, b_scale));
  };
  const int row = lane_id() / 4;
  const int column = lane_id() % 4 * 2;
  return {scaled(d.x, row, column), scaled(d.y, row, column + 1), scaled(d.z, row + 8, column),
          scaled(d.w, row + 8, column + 1)};
}

// d (16 x 8) += a (16 x 32) * b (32 x 8), with a scale for each row of a and each column of b.
// Lanes 4g and 4g + 1 give the scales of rows g and g + 8, and lane 4n that of column n.
template <core::Element A, core::Element B>
RAPT_DEVICE void mma_block_scaled(float* d, const uint32_t* a, ScaleByte a_scale, const uint32_t* b,
                                  ScaleByte b_scale) {
#if __CUDA_ARCH__ >= 1200
  RAPT_FOR_ELEMENTS(RAPT_SCALED)
#else
  const float4 product =
      block_scaled_product<A, B>({a[0], a[1], a[2], a[3]}, a_scale.word >> 8 * a_scale.byte,
                                 {b[0], b[1]}, b_scale.word >> 8 * b_scale.byte);
  d[0] += product.x;
  d[1] += product.y;
  d[2] += product.z;
  d[3] += product.w;
#endif
}

#undef RAPT_UNSCALED
#undef RAPT_SCALED
#undef RAPT_FOR_ELEMENTS

}  // namespace rapt::cuda::ptx
