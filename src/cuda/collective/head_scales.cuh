// The scales of "fp8" inputs, which apply to a row's scores and to its output.
#pragma once

#include "cuda/collective/fragment.cuh"

namespace rapt::cuda {

// It is 1 for an input that has no such scale.
RAPT_DEVICE float head_scale(const core::Operand& operand, const core::WorkTile& work, int head) {
  if (operand.scaling != core::Scaling::per_head) return 1;
  if (operand.heads_per_scale > 1) head = work.kv_head;
  return core::load_real<float>(operand.scales.data, operand.scales.element,
                                operand.scales.offset(work.sequence.index, head, 0));
}

RAPT_DEVICE RowScales with_head_scales(float scale, const Job& job, const core::WorkTile& work,
                                       int first_row) {
  scale *= head_scale(job.problem.k, work, work.kv_head);
  const auto of_row = [&](int half) {
    return scale *
           head_scale(job.problem.q, work, find_row(job, work, lane_row(first_row, half)).head);
  };
  return {{of_row(0), of_row(1)}};
}

template <int N>
RAPT_DEVICE void apply_value_scale(float (&sums)[N], const Job& job, const core::WorkTile& work) {
  const float scale = head_scale(job.problem.v, work, work.kv_head);
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] *= scale;
}

}  // namespace rapt::cuda
