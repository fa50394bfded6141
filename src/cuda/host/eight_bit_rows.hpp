// What wide loads need of a problem whose q, k and v are all 8-bit.
#pragma once

#include <cstdlib>

#include "core/kernel.hpp"
#include "cuda/host/alignment.hpp"

namespace rapt::cuda {

inline core::Verdict judge_8_bit_rows(const core::Problem& problem) {
  using core::Verdict;
  for (const int32_t dim : {problem.qk_dim, problem.v_dim})
    if (dim % 16 != 0 || dim < 16 || dim > 256)
      return Verdict::cannot("it needs head sizes that are multiples of 16, up to 256");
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
