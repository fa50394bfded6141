#include "cuda/repack/mask.hpp"

#include "cuda/repack/passes.hpp"
#include "cuda/runtime/alignment.hpp"

namespace rapt::cuda::repack {
namespace {

constexpr double kMaskBudget = 256 << 20;
constexpr int64_t kLineBytes = 128;  // a row of TMA's box

int64_t extent_of(int64_t stride, int64_t count) { return stride != 0 ? count : 1; }

}  // namespace

MaskShape::MaskShape(const core::Problem& problem)
    : sequences(extent_of(problem.mask.outer_stride, problem.batch)),
      heads(extent_of(problem.mask.head_stride, problem.q_heads)),
      queries(extent_of(problem.mask.token_stride,
                        core::lesser<int64_t>(problem.mask.queries, problem.queries.capacity))),
      keys(core::lesser<int64_t>(problem.mask.keys, problem.keys.capacity)),
      row_bytes(core::round_up(keys * core::bytes_of(problem.mask.element), kLineBytes)) {}

bool gains_by_mask_copy(const core::Problem& problem, const core::Device& device,
                        const core::Kernel& kernel) {
  const core::Mask& mask = problem.mask;
  if (!mask || mask.dim_stride == 0 || problem.lists) return false;
  if (kernel.kind != core::KernelKind::prefill) return false;
  const int32_t bytes = core::bytes_of(mask.element);
  if (mask.element != core::Element::boolean && (bytes != 2 || mask.element != problem.q.element))
    return false;
  const MaskShape shape(problem);
  const double rows = static_cast<double>(shape.sequences) * static_cast<double>(shape.heads) *
                      static_cast<double>(shape.queries);
  const double copied = rows * static_cast<double>(shape.row_bytes);
  if (copied == 0 || copied > kMaskBudget) return false;
  const bool may_use_tma =
      device.architecture == 90 && core::greater(problem.qk_dim, problem.v_dim) <= 128;
  return !has_aligned_rows(mask, may_use_tma ? kPieceBytes : 2 * bytes);
}

core::Mask mask_copy_at(void* memory, const core::Problem& problem) {
  const MaskShape shape(problem);
  core::Mask mask = problem.mask;
  const int64_t row = shape.row_bytes / core::bytes_of(mask.element);
  mask.data = memory;
  mask.outer_stride = shape.sequences > 1 ? shape.heads * shape.queries * row : 0;
  mask.head_stride = shape.heads > 1 ? shape.queries * row : 0;
  mask.token_stride = shape.queries > 1 ? row : 0;
  mask.dim_stride = 1;
  return mask;
}

}  // namespace rapt::cuda::repack
