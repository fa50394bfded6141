// What writing e4m3 takes.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace rapt::cuda::ptx {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
inline constexpr bool kPacksE4m3 = false;
#else
inline constexpr bool kPacksE4m3 = true;
#endif

// Ties go to even. It saturates infinities too, and keeps NaN. Needs kPacksE4m3.
RAPT_DEVICE uint32_t pack_e4m3(float first, float second, float third, float fourth) {
  uint32_t bytes = 0;
  if constexpr (kPacksE4m3)
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
        : "=r"(bytes)
        : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}

// The same for two, into shared memory.
RAPT_DEVICE void store_e4m3_pair(uint32_t address, float first, float second) {
  if constexpr (kPacksE4m3)
    asm volatile(
        "{.reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, %2, %1; st.shared.b16 [%0], pair;}" ::
            "r"(address),
        "f"(first), "f"(second)
        : "memory");
}

}  // namespace rapt::cuda::ptx
