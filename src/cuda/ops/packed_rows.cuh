// How the CTAs of an append check its prefix sums.
#pragma once

#include "core/ops/fresh_tokens.hpp"
#include "cuda/ptx/warp.cuh"

namespace rapt::cuda {

// Every CTA reads all the prefix sums, so a very large batch gets fewer CTAs.
inline int64_t most_append_ctas(int32_t batch_of_sums) {
  constexpr int64_t kMostCtas = 1 << 16;
  constexpr int64_t kFewestCtas = 1 << 12;
  constexpr int64_t kMostReads = 1 << 22;
  return core::clamp(kMostReads / core::greater(batch_of_sums, 1), kFewestCtas, kMostCtas);
}

RAPT_DEVICE core::ThreadSlice thread_in_cta() {
  return {static_cast<int32_t>(threadIdx.x), static_cast<int32_t>(blockDim.x)};
}

}  // namespace rapt::cuda
