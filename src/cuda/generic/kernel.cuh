// Attention on the ordinary cores, for any type, stride and head size.
#pragma once

#include "cuda/generic/mainloop.cuh"
#include "cuda/scheduler/static_scheduler.cuh"

namespace rapt::cuda::generic {

template <core::Element E, bool Scaled>
__global__ __launch_bounds__(kThreads,
                             kResidentCtas<E>) void cuda_general(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char slices[];
  for_each_work_tile(job, [&](const core::WorkTile& work) {
    Mainloop<E, Scaled>(job, work, *reinterpret_cast<SharedStorage<AccumOf<E>>*>(slices)).run();
  });
}

}  // namespace rapt::cuda::generic
