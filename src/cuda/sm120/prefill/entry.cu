// Which problems the block-scaled prefill takes, and its launch.
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm120/prefill/kernel.cuh"

namespace rapt::cuda {
namespace {

using core::Feature;
using core::Scaling;

// Whether every 32 keys from a multiple of 32 share their scales of V.
bool has_whole_value_blocks(const core::Problem& problem) {
  const core::Storage storage = problem.keys.storage;
  return problem.v.scaling == Scaling::blocks_of_tokens &&
         (storage == core::Storage::dense ||
          (storage == core::Storage::paged && problem.pages.page_size % core::kScaleBlock == 0));
}

struct Shapes {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    constexpr auto kE4m3 = core::Element::e4m3;
    const bool all_e4m3 =
        problem.q.element == kE4m3 && problem.k.element == kE4m3 && problem.v.element == kE4m3;
    const auto visit_shape = [&]<class V>(V) {
      return visit(sm120::Shape<V::kQkDim, V::kVDim, V::kGeneral>{});
    };
    return all_e4m3 && core::kUnmodifiedScores.serves(problem) && has_whole_value_blocks(problem)
               ? with_head_size<sm120::kHalf, false, Inputs::widened>(problem, visit_shape)
               : with_head_size<sm120::kHalf, true, Inputs::widened>(problem, visit_shape);
  }
};

template <class Shape>
struct Call {
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, sm120::kRows, Shape::kKeys), workspace) {
    prepared.schedule(device, device.multiprocessors);
  }

  void run(const core::Launch& launch) const {
    prepared.run(launch, [&] {
      launch_kernel<sm120::sm120_prefill<Shape>>(
          prepared.grid(sm120::kThreads, sizeof(typename Shape::Shared)), prepared.job, launch);
    });
  }
};

}  // namespace

extern constexpr core::Implementation sm120_prefill_kernel{
    .features =
        core::Features{Feature::mxfp8, Feature::blocks_of_tokens, Feature::e5m2,
                       Feature::quantized_q} |
        core::kRaggedBatches | core::kBands | core::kScoreModifiers |
        core::Features{Feature::sinks, Feature::lse, Feature::num_splits, Feature::batch_invariant},
    .fast_paths = kSharedFastPaths,
    .can_implement = [](const core::Problem& problem,
                        const core::Device&) { return tensor_cores_can_implement(problem); },
    .is_default_for =
        [](const core::Problem&, const core::Device&) {
          return core::Support::cannot(
              "it has not run on an SM120 chip, so it runs only when it is asked for");
        },
    .workspace_bytes = variant_workspace<Call, Shapes>,
    .launch = launch_variant<Call, Shapes>};

}  // namespace rapt::cuda
