// Which problems the SM100 prefill takes, and which variant serves each.
#include "cuda/sm100/prefill/launch.cuh"

namespace rapt::cuda {
namespace {

using core::Feature;
using core::Scaling;
using core::Support;

// The block-scaled matmul applies its scales along the axis that it sums over.
Support can_scale_values(const core::Problem& problem) {
  if (problem.v.scaling == Scaling::blocks_of_dims)
    return Support::cannot("it needs an MXFP8 v that is blocked along tokens");
  if (problem.v.scaling != Scaling::blocks_of_tokens) return {};
  if (problem.keys.storage == core::Storage::paged &&
      problem.pages.page_size % core::kScaleBlock != 0)
    return Support::cannot("it needs pages of a multiple of 32 for a v blocked along tokens");
  if (problem.keys.storage == core::Storage::packed && problem.batch_invariant)
    return Support::cannot(
        "its key tiles follow a packed v's blocks, which is not batch_invariant");
  return {};
}

Support can_implement(const core::Problem& problem, const core::Device&) {
  constexpr HeadSizeLimit kLimit{
      sm100::kMostQkDim, "it needs head sizes that are multiples of 8, up to 192, and 128 for v"};
  if (const Support support = tensor_cores_can_implement(problem, kLimit); !support) return support;
  if (problem.v_dim > sm100::kMostVDim) return Support::cannot(kLimit.refusal);
  if (core::is_quantized(problem.q) != core::is_quantized(problem.k))
    return Support::cannot("it needs an 8-bit q over 8-bit keys");
  if (const Support support = can_scale_values(problem); !support) return support;
  if (!has_mappable_strides(problem.q) || !has_mappable_strides(problem.k) ||
      !has_mappable_strides(problem.v))
    return Support::cannot("TMA needs strides from 0 to 2^40 bytes");
  if (problem.keys.capacity > 0 && keys_in_box(problem, sm100::kKeys) == 0)
    return Support::cannot("it needs pages of a multiple of 8");
  return has_32_bit_coordinates(problem);
}

struct Configs {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    return core::is_quantized(problem.q) ? visit(sm100::Config<1>{}) : visit(sm100::Config<2>{});
  }
};

constexpr std::array kFastPaths{core::kEqualLengths};

}  // namespace

extern constexpr core::Implementation sm100_prefill_kernel{
    .features = core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
                core::Features{Feature::sinks, Feature::lse, Feature::num_splits,
                               Feature::batch_invariant, Feature::head_scales},
    .fast_paths = kFastPaths,
    .can_implement = can_implement,
    .is_default_for =
        [](const core::Problem&, const core::Device&) {
          return Support::cannot(
              "it has not run on an SM100 chip, so it runs only when it is asked for");
        },
    .workspace_bytes = variant_workspace<sm100::Call, Configs>,
    .launch = launch_variant<sm100::Call, Configs>};

}  // namespace rapt::cuda
