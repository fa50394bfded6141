// One warp's attention on mma.sync: MTiles * 16 query rows against runs of keys in shared memory.
#pragma once

#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/shared_tile.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/collective/terms.cuh"

namespace rapt::cuda {

// With SumRounded the row sum adds up P as the matmul gets it, which cancels much of its rounding
// over a few keys.
template <class V, int MTiles, bool SumRounded = false>
class WarpAttention {
 public:
  float o_accum[MTiles][V::kVDim / 2] = {};
  Softmax<V::kHasModifiers> softmax[MTiles];

  RAPT_DEVICE void begin(const Job& job, const core::WorkTile& work, int first_row) {
    static_assert(V::kHasModifiers || !V::kDequantizes, "a head's scale may be of any sign");
#pragma unroll
    for (int m = 0; m < MTiles; ++m)
      scales_[m] = V::kDequantizes ? with_head_scales<false, !Terms<V>::kTwo>(job.scale, job, work,
                                                                              first_row + 16 * m)
                                   : RowScales{{job.scale, job.scale}};
  }

  // Takes Keys keys from row `stage_row` of the stage, the first of them being key `first_key`.
  // queries(to, m, step) gives the A operand for 16 rows and 16 columns of Q.
  template <int Keys, bool MayHaveRanges = false, class Stage, class Queries>
  RAPT_DEVICE void attend(const Job& job, const core::WorkTile& work, int first_row,
                          const Queries& queries, const Stage& stage, int stage_row, int first_key,
                          TileNeeds needs) {
    // S = QK.
    float scores[MTiles][Keys / 2] = {};
#pragma unroll
    for (int step = 0; step < Stage::KeyTile::kDim / 16; ++step) {
      Terms<V> a[MTiles];
#pragma unroll
      for (int m = 0; m < MTiles; ++m) {
        queries(a[m].high, m, step);
        a[m].make_terms();
      }
#pragma unroll
      for (int key = 0; key < Keys; key += 16) {
        uint32_t b[4];
        ptx::load_matrices(b, stage.keys.row_fragment(stage_row + key, step));
#pragma unroll
        for (int m = 0; m < MTiles; ++m) multiply(scores[m] + key / 2, a[m], b);
      }
    }

    // Score modifiers and the online softmax.
    Terms<V> p[MTiles][Keys / 16];
#pragma unroll
    for (int m = 0; m < MTiles; ++m) {
      make_scores<V::kHasModifiers>(scores[m], job, work, first_row + 16 * m, first_key, needs,
                                    TileFromWork<V::kElement, MayHaveRanges>{job, work, first_key},
                                    scales_[m]);
      if (softmax[m].template compute_p<V::kOperand, SumRounded>(scores[m], job))
        softmax[m].rescale(o_accum[m]);
#pragma unroll
      for (int i = 0; i < Keys / 4; ++i)
        p[m][i / 4].set(i % 4, {scores[m][2 * i], scores[m][2 * i + 1]});
    }

    // O += PV.
#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
#pragma unroll
      for (int step = 0; step < V::kVDim / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, stage.values.fragment(stage_row + key, step));
#pragma unroll
        for (int m = 0; m < MTiles; ++m) multiply(o_accum[m] + 8 * step, p[m][key / 16], b);
      }
    }
  }

  // After the last keys.
  RAPT_DEVICE void finish(const Job& job, const core::WorkTile& work) {
    if constexpr (V::kDequantizes) {
#pragma unroll
      for (int m = 0; m < MTiles; ++m) apply_value_scale(o_accum[m], job, work);
    }
  }

 private:
  static RAPT_DEVICE void multiply(float* product, const Terms<V>& a, const uint32_t (&b)[4]) {
    a.multiply(product, b);
    a.multiply(product + 4, b + 2);
  }

  RowScales scales_[MTiles];
};

}  // namespace rapt::cuda
