// The short kernels' launch.
#pragma once

#include "cuda/sm80/short/kernel.cuh"
#include "cuda/sm80/short/plan.hpp"

namespace rapt::cuda::shorts {

template <class M>
void launch_variant(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const Plan plan =
      make_plan(problem, launch.device,
                {M::Config::kDim, M::registers(launch.device.architecture), M::kTeamWarps});
  // Its launches differ in their shared memory, so the first must not set the limit.
  static KernelState reserved;
  reserved[launch.device.index].get([&] {
    check(cudaFuncSetAttribute(short_attention<M>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most_shared_bytes(launch.device, 1)),
          "reserving shared memory");
    return 0;
  });
  launch_kernel<short_attention<M>>(plan.grid, plan.arguments, launch);
}

template <template <class> class Matmuls, core::Element E, bool HasModifiers>
void launch_by_size(const core::Problem& problem, const core::Launch& launch) {
  const int widest = core::greater(problem.qk_dim, problem.v_dim);
  using Wide = Matmuls<Config<E, HasModifiers, kWideDim>>;
  if constexpr (Wide::kTakesAnyRows) {
    if (widest > 128) return launch_variant<Wide>(problem, launch);
    if (piece_bytes_of(problem) != kChunkBytes) {
      if (widest <= 64)
        return launch_variant<Matmuls<Config<E, HasModifiers, 64, true>>>(problem, launch);
      return launch_variant<Matmuls<Config<E, HasModifiers, 128, true>>>(problem, launch);
    }
  }
  if (widest <= 32 && !core::is_quantized(problem.out))
    return launch_variant<Matmuls<Config<E, HasModifiers, 32>>>(problem, launch);
  if (widest <= 64) return launch_variant<Matmuls<Config<E, HasModifiers, 64>>>(problem, launch);
  if (widest <= 96) return launch_variant<Matmuls<Config<E, HasModifiers, 96>>>(problem, launch);
  launch_variant<Matmuls<Config<E, HasModifiers, 128>>>(problem, launch);
}

template <template <class> class Matmuls, core::Element E>
void launch_of_type(const core::Problem& problem, const core::Launch& launch) {
  if constexpr (Matmuls<Config<E, true, 64>>::kHasUnmodifiedVariants) {
    if (core::kUnmodifiedScores.serves(problem))
      return launch_by_size<Matmuls, E, false>(problem, launch);
  }
  launch_by_size<Matmuls, E, true>(problem, launch);
}

template <template <class> class Matmuls>
void launch_any(const core::Problem& problem, const core::Launch& launch) {
  if (problem.q.element == core::Element::bf16)
    launch_of_type<Matmuls, core::Element::bf16>(problem, launch);
  else
    launch_of_type<Matmuls, core::Element::f16>(problem, launch);
}

using Verdict = core::Support(const core::Problem&, const core::Device&);

constexpr core::Implementation implementation(Verdict* can_implement, Verdict* is_default_for,
                                              void (*launch)(const core::Problem&,
                                                             const core::Launch&)) {
  return {.features = kFeatures,
          .fast_paths = kFastPaths,
          .can_implement = can_implement,
          .is_default_for = is_default_for,
          .workspace_bytes = [](const core::Problem&, const core::Device&) { return size_t{0}; },
          .launch = launch};
}

}  // namespace rapt::cuda::shorts
