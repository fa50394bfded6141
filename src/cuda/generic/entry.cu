// The table entry and the launch of the kernel for the ordinary cores.
#include "cuda/generic/kernel.cuh"
#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda {
namespace {

using namespace generic;

PreparedJob prepare(const core::Problem& problem, const core::Device& device, void* workspace) {
  PreparedJob prepared(problem, core::make_tiling(problem, kTile, kTile), workspace);
  prepared.schedule(device, 2 * device.multiprocessors);
  return prepared;
}

template <core::Element E, bool Scaled = false>
void launch_for(const PreparedJob& prepared, const core::Launch& launch) {
  launch_kernel<cuda_general<E, Scaled>>(prepared.grid(kThreads, sizeof(SharedStorage<AccumOf<E>>)),
                                         prepared.job, launch);
}

void launch_attention(const core::Problem& problem, const core::Launch& launch) {
  using core::Element;
  const DeviceGuard guard(launch.device.index);
  const PreparedJob prepared = prepare(problem, launch.device, launch.workspace);
  prepared.run(launch, [&] {
    if (core::has_quantized_input(problem))
      return problem.q.element == Element::f64 ? launch_for<Element::f64, true>(prepared, launch)
                                               : launch_for<Element::f32, true>(prepared, launch);
    switch (problem.q.element) {
      case Element::f64: return launch_for<Element::f64>(prepared, launch);
      case Element::f32: return launch_for<Element::f32>(prepared, launch);
      case Element::f16: return launch_for<Element::f16>(prepared, launch);
      default: return launch_for<Element::bf16>(prepared, launch);
    }
  });
}

}  // namespace

using core::Feature;

extern constexpr core::Implementation cuda_general_kernel{
    .features =
        core::kAnyInputTypes | core::kRaggedBatches | core::kBands | core::kScoreModifiers |
        core::Features{Feature::fp8_blocks, Feature::qv, Feature::indices, Feature::key_ranges,
                       Feature::sinks, Feature::lse, Feature::num_splits, Feature::batch_invariant},
    .fast_paths = kSharedFastPaths,
    .workspace_bytes =
        [](const core::Problem& problem, const core::Device& device) {
          return prepare(problem, device, nullptr).arena.used();
        },
    .launch = launch_attention};

}  // namespace rapt::cuda
