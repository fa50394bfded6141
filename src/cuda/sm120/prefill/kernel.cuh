// MXFP8 prefill on block-scaled mma.sync. See docs/kernels/sm120_prefill.md.
#pragma once

#include "cuda/scheduler/static_scheduler.cuh"
#include "cuda/sm120/prefill/mainloop.cuh"

namespace rapt::cuda::sm120 {

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void sm120_prefill(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) char tiles[];
  for_each_work_tile(job, [&](const core::WorkTile& work) {
    attend<Config>(job, work, *reinterpret_cast<typename Config::SharedStorage*>(tiles));
  });
}

}  // namespace rapt::cuda::sm120
