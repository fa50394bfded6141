// The mma.sync prefill's launch.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm80/prefill/kernel.cuh"

namespace rapt::cuda::sm80 {

template <class V>
struct Call {
  using Config = sm80::Config<V>;
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, Config::kRows, Config::kKeys), workspace) {
    prepared.schedule(device, resident_ctas(device, Config::kSharedBytes, 2));
  }

  void run(const core::Launch& launch) const {
    prepared.run(launch, [&] {
      launch_kernel<sm80_prefill<V>>(prepared.grid(kThreads, Config::kSharedBytes), prepared.job,
                                     launch);
    });
  }
};

extern const Launcher for_8_bit_inputs;

}  // namespace rapt::cuda::sm80
