// One warp's attention on mma.sync: Blocks * 16 query rows against runs of keys in shared memory.
#pragma once

#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/shared_tile.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/collective/terms.cuh"

namespace rapt::cuda {

// With SumRounded the denominator adds up the weights as the matmul gets them, which cancels much
// of their rounding over a few keys.
template <class V, int Blocks, bool SumRounded = false>
class WarpAttention {
 public:
  float sums[Blocks][V::kVDim / 2] = {};
  Softmax<V::kGeneral> softmax[Blocks];

  RAPT_DEVICE void begin(const Job& job, const core::WorkTile& work, int first_row) {
    static_assert(V::kGeneral || !V::kWidens, "a head's scale may be of any sign");
#pragma unroll
    for (int block = 0; block < Blocks; ++block)
      scales_[block] = V::kWidens ? with_head_scales(job.scale, job, work, first_row + 16 * block)
                                  : RowScales{{job.scale, job.scale}};
  }

  // Takes Keys keys, from row `stage_row` of the stage, the first of them being key `first_key`.
  // queries(to, block, step) gives the A operand for 16 rows and 16 columns of Q.
  template <int Keys, class Stage, class Queries>
  RAPT_DEVICE void attend(const Job& job, const core::WorkTile& work, int first_row,
                          const Queries& queries, const Stage& stage, int stage_row, int first_key,
                          TileNeeds needs) {
    float scores[Blocks][Keys / 2] = {};
#pragma unroll
    for (int step = 0; step < Stage::KeyTile::kDim / 16; ++step) {
      Terms<V> a[Blocks];
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        queries(a[block].high, block, step);
        a[block].spread();
      }
#pragma unroll
      for (int key = 0; key < Keys; key += 16) {
        uint32_t b[4];
        ptx::load_matrices(b, stage.keys.row_fragment(stage_row + key, step));
#pragma unroll
        for (int block = 0; block < Blocks; ++block) multiply(scores[block] + key / 2, a[block], b);
      }
    }

    Terms<V> weights[Blocks][Keys / 16];
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      make_scores<V::kGeneral>(scores[block], job, work, first_row + 16 * block, first_key, needs,
                               TileFromWork<V::kElement>{job, work, first_key}, scales_[block]);
      if (softmax[block].template weigh<V::kOperand, SumRounded>(scores[block], job))
        softmax[block].rescale(sums[block]);
#pragma unroll
      for (int i = 0; i < Keys / 4; ++i)
        weights[block][i / 4].set(i % 4, {scores[block][2 * i], scores[block][2 * i + 1]});
    }

#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
#pragma unroll
      for (int step = 0; step < V::kVDim / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, stage.values.fragment(stage_row + key, step));
#pragma unroll
        for (int block = 0; block < Blocks; ++block)
          multiply(sums[block] + 8 * step, weights[block][key / 16], b);
      }
    }
  }

  // After the last keys.
  RAPT_DEVICE void finish(const Job& job, const core::WorkTile& work) {
    if constexpr (V::kWidens) {
#pragma unroll
      for (int block = 0; block < Blocks; ++block) apply_value_scale(sums[block], job, work);
    }
  }

 private:
  static RAPT_DEVICE void multiply(float* product, const Terms<V>& a, const uint32_t (&b)[4]) {
    a.multiply(product, b);
    a.multiply(product + 4, b + 2);
  }

  RowScales scales_[Blocks];
};

}  // namespace rapt::cuda
