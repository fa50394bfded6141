// The schedule as plain blocks follow it. The GPU starts them in order, so the longest go first.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda {

// A schedule that came from the host can be read while the kernel before still runs.
RAPT_DEVICE void await_plan(const Job& job) {
  if (job.schedule.runs != nullptr) ptx::pdl_wait();
}

// The work stays in shared memory, where it takes no registers from the main loop.
template <class Body>
RAPT_DEVICE void for_each_work(const Job& job, Body body) {
  auto& work = in_shared_memory<core::WorkTile>();
  ptx::pdl_trigger_and_wait(job);
  for (int64_t item = blockIdx.x; item < job.items(); item += gridDim.x) {
    if (threadIdx.x == 0) work = job.work(item);
    __syncthreads();
    body(work);
    __syncthreads();
  }
}

}  // namespace rapt::cuda
