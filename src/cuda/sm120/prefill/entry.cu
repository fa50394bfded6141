// Which problems the block-scaled prefill takes, and which variant serves each.
#include "cuda/sm120/prefill/launch.cuh"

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

struct Configs {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    constexpr auto kE4m3 = core::Element::e4m3;
    const bool all_e4m3 =
        problem.q.element == kE4m3 && problem.k.element == kE4m3 && problem.v.element == kE4m3;
    const auto visit_config = [&]<class V>(V) {
      return visit(sm120::Config<V::kQkDim, V::kVDim, V::kHasModifiers>{});
    };
    return all_e4m3 && core::kUnmodifiedScores.serves(problem) && has_whole_value_blocks(problem)
               ? with_head_size<sm120::kMaskElement, false, InputPath::dequantized>(problem,
                                                                                    visit_config)
               : with_head_size<sm120::kMaskElement, true, InputPath::dequantized>(problem,
                                                                                   visit_config);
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
    .workspace_bytes = variant_workspace<sm120::Call, Configs>,
    .launch = launch_variant<sm120::Call, Configs>};

}  // namespace rapt::cuda
