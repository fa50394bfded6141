// The Hopper prefill's launch.
#pragma once

#include "cuda/host/tensor_cores.hpp"
#include "cuda/kernels/sm90_prefill.cuh"

namespace rapt::cuda::sm90 {

// A Choice is a Variant with its kDesign.
template <class Choice>
struct Call {
  static constexpr Design kDesign = Choice::kDesign;
  using Memory = Shared<kDesign>;
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, kDesign.rows(), kDesign.keys), workspace) {
    prepared.schedule(device, device.multiprocessors);
    if (!problem.uniform() || prepared.most_items() > device.multiprocessors)
      prepared.reserve_counters(1);
  }

  void run(const core::Launch& launch) const {
    constexpr Spans kByteSpans{Memory::Queries::Tile::kSpan, Memory::KeyBytes::Tile::kSpan,
                               Memory::ValueBytes::Tile::kSpan};
    Arguments arguments =
        make_arguments(prepared.job, kDesign.converts() ? kByteSpans : Spans{128, 128, 128});
    if (kDesign.mask_stages > 0) map_mask(arguments);
    const Grid grid{core::lesser<int64_t>(prepared.most_items(), launch.device.multiprocessors),
                    kDesign.threads(), sizeof(Memory)};
    prepared.run(launch, [&] { launch_kernel<sm90_prefill<Choice>>(grid, arguments, launch); });
  }
};

extern const Launcher for_8_bit_inputs;

}  // namespace rapt::cuda::sm90
