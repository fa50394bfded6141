// Writing a fragment to shared memory: stmatrix on Hopper and later, and plain stores before.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace rapt::cuda::ptx {

// The inverse of load_matrices, for a lane whose address there would be `row`.
RAPT_DEVICE void store_matrices(uint32_t row, const uint32_t (&from)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t to = __shfl_sync(kWholeWarp, row, 8 * i + lane_id() / 4) + lane_id() % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(from[i]) : "memory");
  }
#endif
}

}  // namespace rapt::cuda::ptx
