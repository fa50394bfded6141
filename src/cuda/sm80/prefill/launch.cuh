// The mma.sync prefill's launch.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm80/prefill/kernel.cuh"

namespace rapt::cuda::sm80 {

template <class V>
struct Call {
  using Shape = sm80::Shape<V>;
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, Shape::kRows, Shape::kKeys), workspace) {
    prepared.schedule(device, resident_blocks(device, Shape::kSharedBytes, 2));
  }

  void run(const core::Launch& launch) const {
    prepared.run(launch, [&] {
      launch_kernel<sm80_prefill<V>>(prepared.grid(kThreads, Shape::kSharedBytes), prepared.job,
                                     launch);
    });
  }
};

extern const Launcher for_8_bit_inputs;

}  // namespace rapt::cuda::sm80
