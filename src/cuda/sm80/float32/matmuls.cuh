// The two matmuls on mma.sync, each as three products of float16 terms.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/float32/operands.cuh"

namespace rapt::cuda::float32 {

// Each matmul takes other work, which it runs at the best time. A warp with no rows runs only that.
struct WarpMatmuls {
  static constexpr int kTileAlignment = 128;
  static constexpr bool kTakesAnyType = true;

  static RAPT_DEVICE void publish_tile() { __syncthreads(); }

  template <int N, class Queries, class Tile, class Work>
  static RAPT_DEVICE void multiply_keys(float (&dots)[N], const Queries& queries, Tile keys,
                                        bool has_rows, Work work) {
#pragma unroll
    for (float& dot : dots) dot = 0;
    if (has_rows) {
#pragma unroll
      for (int step = 0; step < Queries::kSteps; ++step) {
        const Terms a = queries.terms(step);
#pragma unroll
        for (int key = 0; key < 2 * N; key += 16) {
          Terms b;
          ptx::load_matrices(b.high, keys.row_fragment(key, step));
          ptx::load_matrices(b.low, keys.row_fragment(key, Queries::kSteps + step));
          multiply(dots + key / 2, a, b);
        }
      }
    }
    work();
  }

  template <int N, int Keys, class Tile, class First, class Second>
  static RAPT_DEVICE void multiply_values(float (&o_accum)[N], Weights<Keys>& p, Tile values,
                                          bool has_rows, First first_work, Second second_work) {
    constexpr int kSteps = N / 8;
    constexpr int kStepsAtOnce = 2;
    if (has_rows) {
#pragma unroll
      for (int first = 0; first < kSteps; first += kStepsAtOnce) {
        float product[8 * kStepsAtOnce] = {};
#pragma unroll
        for (int key = 0; key < Keys; key += 16) {
#pragma unroll
          for (int step = 0; step < kStepsAtOnce; ++step) {
            Terms b;
            ptx::load_matrices_transposed(b.high, values.fragment(key, first + step));
            ptx::load_matrices_transposed(b.low, values.fragment(key, kSteps + first + step));
            multiply(product + 8 * step, p.terms[key / 16], b);
          }
        }
        p.template accumulate<8 * kStepsAtOnce>(o_accum + 8 * first, product);
      }
    }
    first_work();
    second_work();
  }

 private:
  // product (16 x 16) += a * b. The product of the low terms is below float32's precision.
  static RAPT_DEVICE void multiply(float* product, const Terms& a, const Terms& b) {
    constexpr core::Element E = core::Element::f16;
#pragma unroll
    for (int n = 0; n < 2; ++n) ptx::mma<E>(product + 4 * n, a.low, b.high + 2 * n);
#pragma unroll
    for (int n = 0; n < 2; ++n) ptx::mma<E>(product + 4 * n, a.high, b.low + 2 * n);
#pragma unroll
    for (int n = 0; n < 2; ++n) ptx::mma<E>(product + 4 * n, a.high, b.high + 2 * n);
  }
};

}  // namespace rapt::cuda::float32
