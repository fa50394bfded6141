// Latent, sparse and wide-head attention on mma.sync. See docs/kernels/sm80_latent.md.
#pragma once

#include "cuda/scheduler/static_scheduler.cuh"
#include "cuda/sm80/latent/mainloop.cuh"

namespace rapt::cuda::sm80::latent {

template <core::Element E>
__global__ __launch_bounds__(kThreads,
                             1) void sm80_latent(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char memory[];
  for_each_work_tile(arguments.job, [&](const core::WorkTile& work) {
    TwoLevelAccumulator<kAccumulators> outer;
    Mainloop<E>(arguments, work, share_reach(arguments.job, work),
                *reinterpret_cast<SharedStorage*>(memory))
        .run(outer);
  });
}

}  // namespace rapt::cuda::sm80::latent
