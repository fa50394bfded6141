// The scores of FP8 inputs by 16-bit mma.sync, whose sums keep float32's precision. A warp takes
// this way by itself where the FP8 matmul's sums are too coarse.
#pragma once

#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"

namespace rapt::cuda::sm90 {

// A warp's 16 rows by a tile's keys. get_queries(step, to) gives a step's A operand of FP8 codes.
// Q and K are widened alike, so the order of a step's columns does not matter.
template <class KeyTile, int N, class GetQueries>
RAPT_DEVICE void compute_exact_scores(float (&scores)[N], GetQueries get_queries, KeyTile keys,
                                      RowScales scales) {
  const auto widen = [](uint32_t codes, int pair) {
    return ptx::fp8_to_f16<core::Element::e4m3>(codes, pair);
  };
  clear(scores);
#pragma unroll
  for (int step = 0; step < KeyTile::kSteps; ++step) {
    uint32_t codes[4];
    get_queries(step, codes);
    uint32_t queries[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) queries[n] = widen(codes[n / 4 * 2 + n % 2], n / 2 % 2);
#pragma unroll
    for (int i = 0; i < N; i += 8) {
      ptx::load_matrices(codes, keys.row_fragment(2 * i, step));
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const uint32_t pairs[2] = {widen(codes[n], 0), widen(codes[n], 1)};
        ptx::mma<core::Element::f16>(scores + i + n / 2 * 4, queries + n % 2 * 4, pairs);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], scales.of[Fragment::row(i)]);
}

}  // namespace rapt::cuda::sm90
