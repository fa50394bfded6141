// Prefill on mma.sync. See docs/kernels/sm80_prefill.md.
#pragma once

#include "cuda/scheduler/static_scheduler.cuh"
#include "cuda/sm80/prefill/mainloop.cuh"

namespace rapt::cuda::sm80 {

template <class V>
__global__ __launch_bounds__(kThreads, 2) void sm80_prefill(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) char tiles[];
  for_each_work_tile(
      job, [&](const core::WorkTile& work) { attend<V>(job, work, ptx::shared_address(tiles)); });
}

}  // namespace rapt::cuda::sm80
