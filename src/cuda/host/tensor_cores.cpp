#include "cuda/host/tensor_cores.hpp"

#include <cstdlib>

#include "core/scales.hpp"

namespace rapt::cuda {

core::Verdict judge_for_tensor_cores(const core::Problem& problem) {
  using core::Element;
  using core::Verdict;
  if (core::has_quantized_input(problem)) return Verdict::cannot("it takes no 8-bit inputs");
  const Element element = problem.q.element;
  if ((element != Element::f16 && element != Element::bf16) || problem.k.element != element ||
      problem.v.element != element)
    return Verdict::cannot("it needs float16 or bfloat16 inputs");
  for (const int32_t dim : {problem.qk_dim, problem.v_dim})
    if (dim % 8 != 0 || dim < 8 || dim > 256)
      return Verdict::cannot("it needs head sizes that are multiples of 8, up to 256");
  if (problem.query_capacity() == 0) return {};
  if (!has_aligned_rows(problem.q, 16) ||
      (problem.keys.capacity > 0 &&
       !(has_aligned_rows(problem.k, 16) && has_aligned_rows(problem.v, 16))))
    return Verdict::cannot("it needs contiguous rows of q, k and v that start on 16 bytes");
  if (std::abs(problem.mask.dim_stride) > INT32_MAX)
    return Verdict::cannot("it needs a mask whose keys are under 2^31 elements apart");
  return {};
}

}  // namespace rapt::cuda
