// The per-head scales of FP8 inputs. Those of q and k apply to the scores, and v's to the output.
#pragma once

#include "cuda/collective/fragment.cuh"

namespace rapt::cuda {

// Whether an input has no such scales, or float32 ones.
RAPT_SHARED bool has_float32_scales(const core::Operand& operand) {
  return (operand.scaling != core::Scaling::per_head) |
         (operand.scales.element == core::Element::f32);
}

inline bool has_float32_scales(const core::Problem& problem) {
  return has_float32_scales(problem.q) && has_float32_scales(problem.k) &&
         has_float32_scales(problem.v);
}

// It is 1 for an input that has no such scale. Float32 says that the type is known.
template <bool Float32>
RAPT_DEVICE float head_scale(const core::Operand& operand, const core::WorkTile& work, int head) {
  if (operand.scaling != core::Scaling::per_head) return 1;
  return core::load_real<float>(operand.scales.data,
                                Float32 ? core::Element::f32 : operand.scales.element,
                                operand.scales.offset(work.sequence.index, head, 0));
}

// With Branches, float32 has code of its own. Otherwise each load waits for the one before.
template <bool Float32 = false, bool Branches = !Float32>
RAPT_DEVICE RowScales with_head_scales(float scale, const Job& job, const core::WorkTile& work,
                                       int first_row) {
  const core::Problem& problem = job.problem;
  if constexpr (Branches) {
    if (has_float32_scales(problem.q) & has_float32_scales(problem.k)) [[likely]]
      return with_head_scales<true>(scale, job, work, first_row);
  }
  scale *= head_scale<Float32>(problem.k, work, work.kv_head);
  const auto of_row = [&](int r) {
    const int head = find_row(job, work, Fragment::tile_row(first_row, r)).head;
    return scale * head_scale<Float32>(problem.q, work,
                                       problem.q.heads_per_scale > 1 ? work.kv_head : head);
  };
  return {{of_row(0), of_row(1)}};
}

template <bool Float32 = false, int N>
RAPT_DEVICE void apply_value_scale(float (&o_accum)[N], const Job& job,
                                   const core::WorkTile& work) {
  const float scale = head_scale<Float32>(job.problem.v, work, work.kv_head);
#pragma unroll
  for (int i = 0; i < N; ++i) o_accum[i] *= scale;
}

}  // namespace rapt::cuda
