// The block-scaled prefill's launch.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm120/prefill/kernel.cuh"

namespace rapt::cuda::sm120 {

template <class Config>
struct Call {
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, kRows, Config::kKeys), workspace) {
    prepared.schedule(device, device.multiprocessors);
  }

  void run(const core::Launch& launch) const {
    prepared.run(launch, [&] {
      launch_kernel<sm120_prefill<Config>>(
          prepared.grid(kThreads, sizeof(typename Config::SharedStorage)), prepared.job, launch);
    });
  }
};

}  // namespace rapt::cuda::sm120
