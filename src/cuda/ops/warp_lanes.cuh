// A warp as the threads that share a block in core/ops/quantize.hpp.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace rapt::cuda {

struct WarpLanes {
  static constexpr int32_t kLanes = 32;
  RAPT_DEVICE static int32_t lane() { return lane_id(); }
  RAPT_DEVICE static uint32_t largest(uint32_t own) { return __reduce_max_sync(kWholeWarp, own); }
};

}  // namespace rapt::cuda
