// The mma.sync latent kernel's table entry, and its launch.
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm80/latent/kernel.cuh"

namespace rapt::cuda {
namespace {

using namespace sm80::latent;
using core::Feature;

PreparedJob prepare(const core::Problem& problem, const core::Device& device, void* workspace) {
  PreparedJob prepared(problem, core::make_tiling(problem, kRows, kKeys), workspace);
  prepared.schedule(device, device.multiprocessors);
  return prepared;
}

void launch_attention(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const PreparedJob prepared = prepare(problem, launch.device, launch.workspace);
  const int v_boxes = boxes_in(problem.v_dim);
  const int qk_boxes = least_qk_boxes(problem, v_boxes);
  const Arguments arguments{prepared.job, lay_out_boxes(problem, qk_boxes, v_boxes), qk_boxes,
                            v_boxes};
  const Grid grid = prepared.grid(kThreads, sizeof(SharedStorage));
  prepared.run(launch, [&] {
    if (problem.q.element == core::Element::bf16)
      launch_kernel<sm80_latent<core::Element::bf16>>(grid, arguments, launch);
    else
      launch_kernel<sm80_latent<core::Element::f16>>(grid, arguments, launch);
  });
}

}  // namespace

extern constexpr core::Implementation sm80_latent_kernel{
    .features = core::kHalfTypes | core::kRaggedBatches | core::kBands | core::kScoreModifiers |
                core::Features{Feature::qv, Feature::indices, Feature::key_ranges, Feature::sinks,
                               Feature::lse, Feature::num_splits, Feature::batch_invariant},
    .fast_paths = kSharedFastPaths,
    .can_implement = [](const core::Problem& problem,
                        const core::Device&) { return latent_kernels_can_implement(problem); },
    .is_default_for = needs_latent_kernel,
    .workspace_bytes =
        [](const core::Problem& problem, const core::Device& device) {
          return prepare(problem, device, nullptr).arena.used();
        },
    .launch = launch_attention};

}  // namespace rapt::cuda
