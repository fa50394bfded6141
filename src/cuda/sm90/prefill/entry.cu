// Which problems the Hopper prefill takes, and its 16-bit kernels.
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/prefill/launch.cuh"

namespace rapt::cuda {
namespace {

constexpr sm90::KernelTraits traits_for(int qk_dim, int v_dim, bool general) {
  const bool roomy = qk_dim <= 128;
  sm90::KernelTraits design{.qk_dim = qk_dim, .v_dim = v_dim, .keys = v_dim > 128 ? 80 : 128};
  if (general) {
    design.mask_stages = roomy ? 2 : 0;
  } else if (qk_dim <= 96) {
    // The softmax takes as long as the matmuls here, so a third warpgroup pays.
    design.groups = 3;
    design.producer_registers = 32;
    design.keys = qk_dim <= 64 ? 128 : 96;
    design.key_stages = design.value_stages = qk_dim <= 64 ? 4 : 2;
    design.query_stages = 2;
    design.chain = true;
  } else {
    design.queries_in_registers = design.chain = roomy;
  }
  return design;
}

template <class V>
struct Choice : V {
  static constexpr sm90::KernelTraits kTraits = traits_for(V::kQkDim, V::kVDim, V::kGeneral);
};

template <class V>
using Call = sm90::Call<Choice<V>>;

using core::Feature;

// With 8-bit inputs the registers leave no room for score modifiers.
constexpr core::FastPath k8BitInputs{
    "8-bit inputs", core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
                        core::Features{Feature::sinks, Feature::lse, Feature::num_splits,
                                       Feature::batch_invariant}};
constexpr std::array kFastPaths{core::kEqualLengths, core::kUnmodifiedScores, core::kNormalizeOnly,
                                k8BitInputs};

core::Support can_implement(const core::Problem& problem, const core::Device&) {
  if (const core::Support support = tensor_cores_can_implement(problem); !support) return support;
  if (core::has_quantized_input(problem) && widening_for(problem).inputs == Inputs::two_terms)
    return core::Support::cannot("it takes no float16 q over MXFP8");
  if (core::has_quantized_input(problem) && !k8BitInputs.serves(problem))
    return core::Support::cannot("it takes 8-bit inputs only with unmodified scores");
  if (!has_mappable_strides(problem.q) || !has_mappable_strides(problem.k) ||
      !has_mappable_strides(problem.v))
    return core::Support::cannot("TMA needs strides from 0 to 2^40 bytes");
  if (problem.query_capacity() * problem.q_heads > (1 << 30) ||
      problem.keys.capacity > INT32_MAX - 256)
    return core::Support::cannot("it counts rows and tokens in 32 bits");
  return {};
}

constexpr auto launcher_for = by_input_width<Call, sm90::for_8_bit_inputs>;

}  // namespace

extern constexpr core::Implementation sm90_prefill_kernel{
    .features =
        core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
        core::kScoreModifiers |
        core::Features{Feature::sinks, Feature::lse, Feature::num_splits, Feature::batch_invariant},
    .fast_paths = kFastPaths,
    .can_implement = can_implement,
    .workspace_bytes = chosen_workspace<launcher_for>,
    .launch = launch_chosen<launcher_for>};

}  // namespace rapt::cuda
