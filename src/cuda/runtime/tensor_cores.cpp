#include "cuda/runtime/tensor_cores.hpp"

#include <cstdlib>

namespace rapt::cuda {
namespace {

using core::Element;
using core::Support;

bool has_blocks(const core::Operand& operand) {
  return core::is_quantized(operand) && operand.scaling != core::Scaling::per_head;
}

Support can_load_8_bits(const core::Problem& problem) {
  if (!core::has_quantized_input(problem)) return {};
  if (problem.qk_dim % 16 != 0 || problem.v_dim % 16 != 0)
    return Support::cannot("it needs 8-bit head sizes that are multiples of 16");
  for (const core::Operand* operand : {&problem.q, &problem.k, &problem.v}) {
    const core::View& scales = operand->scales;
    if (static_cast<uint64_t>(scales.dim_stride | scales.token_stride) > INT32_MAX)
      return Support::cannot("it needs scales from 0 to 2^31 bytes apart");
  }
  if (problem.v.scaling != core::Scaling::blocks_of_tokens || problem.keys.capacity == 0) return {};
  if (problem.keys.storage == core::Storage::paged && problem.pages.page_size % 16 != 0)
    return Support::cannot("it needs pages of a multiple of 16 for a v blocked along tokens");
  if (!has_aligned_rows(problem.v.scales, 8))
    return Support::cannot(
        "it needs contiguous rows of scales that start on 8 bytes, for a v blocked along tokens");
  return {};
}

}  // namespace

// float16 is much the cheaper to convert to, where it will do.
Dequantization dequantization_for(const core::Problem& problem) {
  const bool blocks = has_blocks(problem.q) || has_blocks(problem.k) || has_blocks(problem.v);
  if (problem.q.element == Element::f16)
    return {Element::f16, blocks ? InputPath::two_terms : InputPath::dequantized};
  const bool bf16 = blocks || problem.q.element == Element::bf16 ||
                    (problem.mask && problem.mask.element == Element::bf16);
  return {bf16 ? Element::bf16 : Element::f16, InputPath::dequantized};
}

Support tensor_cores_can_implement(const core::Problem& problem, HeadSizeLimit limit) {
  if (const Support support = can_load_8_bits(problem); !support) return support;
  for (const int32_t dim : {problem.qk_dim, problem.v_dim})
    if (dim % 8 != 0 || dim < 8 || dim > limit.most) return Support::cannot(limit.refusal);
  if (problem.query_capacity() == 0) return {};
  if (!has_aligned_rows(problem.q, 16) ||
      (problem.keys.capacity > 0 &&
       !(has_aligned_rows(problem.k, 16) && has_aligned_rows(problem.v, 16))))
    return Support::cannot("it needs contiguous rows of q, k and v that start on 16 bytes");
  if (std::abs(problem.mask.dim_stride) > INT32_MAX)
    return Support::cannot("it needs a mask whose keys are under 2^31 elements apart");
  return {};
}

}  // namespace rapt::cuda
