// How the blocks of an append check its prefix sums.
#pragma once

#include "core/ops/fresh_tokens.hpp"
#include "cuda/ptx/warp.cuh"

namespace rapt::cuda {

// Every block reads all the prefix sums, so a very large batch gets fewer blocks.
inline int64_t most_append_blocks(int32_t batch_of_sums) {
  constexpr int64_t kMostBlocks = 1 << 16;
  constexpr int64_t kFewestBlocks = 1 << 12;
  constexpr int64_t kMostReads = 1 << 22;
  return core::clamp(kMostReads / core::greater(batch_of_sums, 1), kFewestBlocks, kMostBlocks);
}

RAPT_DEVICE core::Lane lane_in_block() {
  return {static_cast<int32_t>(threadIdx.x), static_cast<int32_t>(blockDim.x)};
}

}  // namespace rapt::cuda
