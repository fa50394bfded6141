// Which problems the latent kernel takes.
#include "cuda/collective/scattered_scores.cuh"
#include "cuda/sm90/latent/plan.cuh"

namespace rapt::cuda {
namespace {

using namespace sm90::latent;
using core::Feature;
using core::Support;

constexpr std::array kFastPaths{core::kEqualLengths, kUnmodifiedListedScores, core::kNormalizeOnly};

Support can_dequantize(const core::Problem& problem) {
  if (!core::has_quantized_input(problem)) return {};
  if (matmul_element(problem) == core::Element::f16)
    return Support::cannot("it takes no 8-bit inputs beside float16, whose range is too small");
  for (const core::Operand* operand : {&problem.q, &problem.k, &problem.v, &problem.qv}) {
    if (operand->scaling != core::Scaling::fp8_blocks) continue;
    const int32_t dim =
        operand == &problem.q || operand == &problem.k ? problem.qk_dim : problem.v_dim;
    const bool floats = has_float_scales(*operand);
    if (floats && (operand == &problem.q || operand == &problem.qv))
      return Support::cannot("it takes no float scales for blocks of q or qv");
    if (operand->block % (floats ? kBoxSize : 16) != 0 && operand->block < dim)
      return Support::cannot("it needs FP8 blocks of a multiple of 64, or of 16 with E8M0 scales");
  }
  if (scale_boxes_for(problem) > 0 && problem.v_dim > 8 * kBoxSize)
    return Support::cannot("with float scales it needs a v of head size 512 at most");
  return {};
}

Support can_implement(const core::Problem& problem, const core::Device&) {
  if (const Support support = latent_kernels_can_implement(problem); !support) return support;
  if (const Support support = can_dequantize(problem); !support) return support;
  return has_32_bit_coordinates(problem);
}

const Launcher& launcher_for(const core::Problem& problem) {
  return matmul_element(problem) == core::Element::f16 ? for_float16 : for_bfloat16;
}

}  // namespace

extern constexpr core::Implementation sm90_latent_kernel{
    .features = core::kHalfTypes | core::kRaggedBatches | core::kBands | core::kScoreModifiers |
                core::Features{Feature::fp8, Feature::fp8_blocks, Feature::mxfp8, Feature::e5m2,
                               Feature::quantized_q, Feature::partly_quantized, Feature::qv,
                               Feature::indices, Feature::key_ranges, Feature::sinks, Feature::lse,
                               Feature::num_splits, Feature::batch_invariant},
    .fast_paths = kFastPaths,
    .can_implement = can_implement,
    .is_default_for = needs_latent_kernel,
    .workspace_bytes = chosen_workspace<launcher_for>,
    .launch = launch_chosen<launcher_for>};

}  // namespace rapt::cuda
