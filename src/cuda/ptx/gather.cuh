// Loads for rows that come from anywhere.
#pragma once

#include "cuda/ptx/copy.cuh"

namespace rapt::cuda::ptx {

// copy_async, or nothing, with no branch.
RAPT_DEVICE void copy_async_if(bool wanted, uint32_t to, const void* from, bool read) {
  asm volatile(
      "{.reg .pred p, zeros; setp.ne.b32 p, %3, 0; setp.eq.b32 zeros, %2, 0;\n"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros;}" ::"r"(to),
      "l"(from), "r"(int{read}), "r"(int{wanted})
      : "memory");
}

RAPT_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Copies 4 bytes, or writes zeros without reading.
RAPT_DEVICE void copy_word_async(uint32_t to, const void* from, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(read ? 4 : 0)
               : "memory");
}

}  // namespace rapt::cuda::ptx
