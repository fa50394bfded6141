// The table entry and the variants of the float32 kernel on wgmma. All but its matmuls is
// sm80_float32's.
#include "cuda/sm80/float32/kernel.cuh"
#include "cuda/sm90/float32/matmuls.cuh"

namespace rapt::cuda {
namespace {

using namespace float32;
using core::Support;

// Columns, row warps, keys and resident warps.
constexpr std::array kVariants{
    variant<WarpgroupMatmuls, 32, 4, 64, 16>(), variant<WarpgroupMatmuls, 64, 4, 64, 12>(1.1F),
    variant<WarpgroupMatmuls, 64, 8, 128, 8>(1.25F), variant<WarpgroupMatmuls, 128, 4, 32, 8>(0.8F),
    variant<WarpgroupMatmuls, 128, 8, 64, 8>()};

Support can_implement(const core::Problem& problem, const core::Device& /*device*/) {
  if (Slices(problem, kWidestSlice).all > 2)
    return Support::cannot("it needs head sizes up to 256");
  return can_count_and_mask(problem);
}

Support is_default_for(const core::Problem& problem, const core::Device& device) {
  constexpr int64_t kMostRowsOfFewerWarps = 32;
  if (suits_direct_loop(problem, device))
    return Support::cannot("sm80_float32 is faster with so few rows");
  if (problem.batch_invariant || mean_length(problem, problem.queries) * problem.q_heads >
                                     kMostRowsOfFewerWarps * problem.kv_heads)
    return {};
  return Support::cannot("sm80_float32 is faster with up to 32 rows for each KV head");
}

Variants variants_for(const core::Problem& /*problem*/, const core::Device& /*device*/) {
  return kVariants;
}

}  // namespace

extern constexpr core::Implementation sm90_float32_kernel{
    .features = kFeatures,
    .fast_paths = kFastPaths,
    .can_implement = can_implement,
    .is_default_for = is_default_for,
    .workspace_bytes = workspace_with<variants_for>,
    .launch = launch_with<variants_for>};

}  // namespace rapt::cuda
