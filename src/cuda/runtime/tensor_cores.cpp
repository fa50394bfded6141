#include "cuda/runtime/tensor_cores.hpp"

#include <cstdlib>

#include "cuda/collective/latent_boxes.hpp"

namespace rapt::cuda {
namespace {

using core::Element;
using core::Feature;
using core::Support;

bool has_blocks(const core::Operand& operand) {
  return core::is_quantized(operand) && operand.scaling != core::Scaling::per_head;
}

Support can_load_8_bits(const core::Problem& problem) {
  if (!core::has_quantized_input(problem)) return {};
  const auto is_odd = [](int32_t dim, const core::Operand& a, const core::Operand& b) {
    return dim % 16 != 0 && (core::is_quantized(a) || core::is_quantized(b));
  };
  if (is_odd(problem.qk_dim, problem.q, problem.k) || is_odd(problem.v_dim, problem.qv, problem.v))
    return Support::cannot("it needs 8-bit head sizes that are multiples of 16");
  for (const core::Operand* operand : {&problem.q, &problem.k, &problem.v, &problem.qv}) {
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

Support latent_kernels_can_implement(const core::Problem& problem) {
  constexpr HeadSizeLimit kUpTo576{kMostBoxes * kBoxSize,
                                   "it needs head sizes that are multiples of 8, up to 576"};
  if (const Support support = tensor_cores_can_implement(problem, kUpTo576); !support)
    return support;
  if (least_qk_boxes(problem, 0) > kMostBoxes)
    return Support::cannot(
        "with qv it needs head sizes that add up to 576 at most, each rounded up to 64");
  return {};
}

Support needs_latent_kernel(const core::Problem& problem, const core::Device& /*device*/) {
  const core::Features features = core::features_of(problem);
  if (core::greater(problem.qk_dim, problem.v_dim) > kUpTo256.most) return {};
  for (const Feature own :
       {Feature::qv, Feature::indices, Feature::fp8_blocks, Feature::partly_quantized})
    if (features.has(own)) return {};
  return Support::cannot("other kernels are faster at head sizes up to 256");
}

Support tensor_cores_can_implement(const core::Problem& problem, HeadSizeLimit limit) {
  if (const Support support = can_load_8_bits(problem); !support) return support;
  for (const int32_t dim : {problem.qk_dim, problem.v_dim})
    if (dim % 8 != 0 || dim < 8 || dim > limit.most) return Support::cannot(limit.refusal);
  if (problem.query_capacity() == 0) return {};
  if (!has_aligned_rows(problem.q, 16) || (problem.has_qv() && !has_aligned_rows(problem.qv, 16)) ||
      (problem.keys.capacity > 0 &&
       !(has_aligned_rows(problem.k, 16) && has_aligned_rows(problem.v, 16))))
    return Support::cannot("it needs contiguous rows of q, k and v that start on 16 bytes");
  if (std::abs(problem.mask.dim_stride) > INT32_MAX)
    return Support::cannot("it needs a mask whose keys are under 2^31 elements apart");
  return {};
}

}  // namespace rapt::cuda
