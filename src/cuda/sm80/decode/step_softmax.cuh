// The online softmax of one step of a warp.
#pragma once

#include "cuda/collective/softmax.cuh"

namespace rapt::cuda::decode {

// Turns scores into P for a matmul in E, and rescales the O accumulator if need be. P is 0 past the
// lane's first OwnRows rows. The factors of Softmax::rescale would hold two registers from step to
// step.
template <core::Element E, int OwnRows, int N>
RAPT_DEVICE void take_softmax(Softmax<true>& softmax, float (&scores)[8], float (&o_accum)[N],
                              bool first) {
  const auto clear_other_row = [&] {
#pragma unroll
    for (int n = 0; OwnRows == 1 && n < 4; ++n) scores[Fragment::index(1, n)] = 0;
  };
  const float old_max[2] = {softmax.row_max(0), softmax.row_max(1)};
  const Job unread;  // the scores are scaled already
  clear_other_row();
  if (softmax.compute_p<E, E == core::Element::f16>(scores, unread) && !first) [[unlikely]] {
#pragma unroll
    for (int r = 0; r < OwnRows; ++r) {
      const float factor = softmax.rescale_since(r, old_max[r]);
#pragma unroll
      for (int n = 0; n < N / 2; ++n) o_accum[Fragment::index(r, n)] *= factor;
    }
  }
  clear_other_row();
}

}  // namespace rapt::cuda::decode
