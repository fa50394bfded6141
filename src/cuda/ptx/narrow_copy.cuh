// Moving 2 bytes between global and shared memory.
#pragma once

#include "cuda/ptx/copy.cuh"

namespace rapt::cuda::ptx {

// 0 if it is not wanted.
RAPT_DEVICE uint32_t load_16_if(bool wanted, const void* from) {
  uint32_t value = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.L2::128B.u16 %0, [%2];}"
               : "+r"(value)
               : "r"(int{wanted}), "l"(from));
  return value;
}

RAPT_DEVICE void store_16_if(bool wanted, void* to, uint32_t value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u16 [%1], %2;}" ::"r"(int{wanted}),
      "l"(to), "r"(value));
}

RAPT_DEVICE void store_shared_16(uint32_t address, uint32_t value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

}  // namespace rapt::cuda::ptx
