// The table entry and the variants of the float32 kernel on mma.sync.
#include "cuda/sm80/float32/kernel.cuh"
#include "cuda/sm80/float32/matmuls.cuh"

namespace rapt::cuda {
namespace {

using namespace float32;
using core::Feature;
using core::Support;

// Columns, row warps, keys and resident warps.
constexpr std::array kVariants{
    variant<WarpMatmuls, 32, 1, 32, 16>(1.5F), variant<WarpMatmuls, 32, 4, 64, 12>(),
    variant<WarpMatmuls, 64, 1, 16, 12>(),     variant<WarpMatmuls, 64, 4, 32, 12>(),
    variant<WarpMatmuls, 128, 1, 16, 8>(),     variant<WarpMatmuls, 128, 2, 16, 8>(),
    variant<WarpMatmuls, 128, 4, 32, 8>(),     variant<WarpMatmuls, 128, 8, 64, 8>(1.6F)};

Support can_implement(const core::Problem& problem, const core::Device& /*device*/) {
  if (Slices(problem, kWidestSlice).all <= kMostSlices) return can_count_and_mask(problem);
  return Support::cannot(
      problem.has_qv()
          ? "with qv it needs head sizes that add up to 640 at most, each rounded up to 128"
          : "it needs head sizes up to 640");
}

Support is_default_for(const core::Problem& problem, const core::Device& /*device*/) {
  if (core::features_of(problem).has(Feature::float32)) return {};
  return Support::cannot("it is the default only for float32");
}

Variants variants_for(const core::Problem& problem, const core::Device& device) {
  return suits_direct_loop(problem, device) ? direct_variants() : kVariants;
}

}  // namespace

Variants float32::warp_variants() { return kVariants; }

extern constexpr core::Implementation sm80_float32_kernel{
    .features = kFeatures | core::kHalfTypes | core::k8BitFormats |
                core::Features{Feature::partly_quantized, Feature::fp8_blocks, Feature::qv,
                               Feature::indices},
    .fast_paths = kFastPaths,
    .can_implement = can_implement,
    .is_default_for = is_default_for,
    .workspace_bytes = workspace_with<variants_for>,
    .launch = launch_with<variants_for>};

}  // namespace rapt::cuda
