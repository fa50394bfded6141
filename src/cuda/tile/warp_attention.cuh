// One warp's attention on mma.sync: Blocks * 16 query rows against runs of keys in shared memory.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "cuda/tile/softmax.cuh"

namespace rapt::cuda {

// With SumRounded the denominator adds up the weights as the matmul gets them, which cancels much
// of their rounding over a few keys.
template <core::Element E, bool General, int Blocks, int VDim, bool SumRounded = false>
struct WarpAttention {
  float sums[Blocks][VDim / 2] = {};
  Softmax<General> softmax[Blocks];

  // Takes Keys keys, from row `stage_row` of the stage, the first of them being key `first_key`.
  // queries(to, block, step) gives the A operand for 16 rows and 16 columns of Q.
  template <int Keys, class Stage, class Queries>
  RAPT_DEVICE void attend(const Job& job, const core::Work& work, int first_row,
                          const Queries& queries, const Stage& stage, int stage_row, int first_key,
                          TileNeeds needs) {
    float scores[Blocks][Keys / 2] = {};
#pragma unroll
    for (int step = 0; step < Stage::KeyTile::kDim / 16; ++step) {
      uint32_t a[Blocks][4];
#pragma unroll
      for (int block = 0; block < Blocks; ++block) queries(a[block], block, step);
#pragma unroll
      for (int key = 0; key < Keys; key += 16) {
        uint32_t b[4];
        ptx::load_matrices(b, stage.keys.row_fragment(stage_row + key, step));
#pragma unroll
        for (int block = 0; block < Blocks; ++block) multiply(scores[block] + key / 2, a[block], b);
      }
    }

    uint32_t weights[Blocks][Keys / 4];
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      make_scores<General>(scores[block], job, work, first_row + 16 * block, first_key, needs,
                           TileFromWork<E>{job, work, first_key});
      if (softmax[block].template weigh<SumRounded>(scores[block], job))
        softmax[block].rescale(sums[block]);
      pack_weights<E>(weights[block], scores[block]);
    }

#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
#pragma unroll
      for (int step = 0; step < VDim / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, stage.values.fragment(stage_row + key, step));
#pragma unroll
        for (int block = 0; block < Blocks; ++block)
          multiply(sums[block] + 8 * step, weights[block] + key / 4, b);
      }
    }
  }

 private:
  static RAPT_DEVICE void multiply(float* product, const uint32_t* a, const uint32_t (&b)[4]) {
    ptx::mma<E>(product, a, b);
    ptx::mma<E>(product + 4, a, b + 2);
  }
};

}  // namespace rapt::cuda
