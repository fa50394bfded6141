// The per-head scales of FP8 inputs. Those of q and k apply to the scores, and v's to the output.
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
  const auto of_row = [&](int r) {
    return scale * head_scale(job.problem.q, work,
                              find_row(job, work, Fragment::tile_row(first_row, r)).head);
  };
  return {{of_row(0), of_row(1)}};
}

template <int N>
RAPT_DEVICE void apply_value_scale(float (&o_accum)[N], const Job& job,
                                   const core::WorkTile& work) {
  const float scale = head_scale(job.problem.v, work, work.kv_head);
#pragma unroll
  for (int i = 0; i < N; ++i) o_accum[i] *= scale;
}

}  // namespace rapt::cuda
