// A step's two matmuls on mma.sync.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/short/buffers.cuh"

namespace rapt::cuda::shorts {

template <class C>
struct WarpMatmuls {
  using Config = C;
  using Buffer = KeyBuffer<C>;
  static constexpr core::Element E = C::kElement;
  static constexpr int Dim = C::kDim;
  static constexpr int kTeamWarps = 1;
  static constexpr int kMostStepKeys = 32;
  // It is built for every chip, and memory bounds most of its calls.
  static constexpr bool kHasUnmodifiedVariants = false;

  // The fewest that do not spill. The code for chips before Hopper needs more.
  static constexpr int registers(int architecture) {
    if (Dim <= 32) return architecture >= 90 ? 96 : 128;
    if (Dim <= 64) return architecture >= 90 ? 128 : 168;
    return Dim <= 96 ? 168 : 200;
  }

  static RAPT_DEVICE void fence_loads() {}

  template <int N>
  static RAPT_DEVICE void qk(float (&scores)[N], uint32_t (&queries)[Dim / 4], Buffer buffer) {
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step) {
      const auto box = buffer.keys(step / Buffer::kBoxSteps);
#pragma unroll
      for (int key = 0; key < 2 * N; key += kKeyStep) {
        uint32_t b[4];
        ptx::load_matrices(b, box.row_fragment(key, step % Buffer::kBoxSteps));
        multiply(scores + key / 2, queries + 4 * step, b);
      }
    }
  }

  template <int N>
  static RAPT_DEVICE void pv(float (&o_accum)[Dim / 2], uint32_t (&p)[N], Buffer buffer) {
#pragma unroll
    for (int key = 0; key < 4 * N; key += kKeyStep) {
#pragma unroll
      for (int step = 0; step < Dim / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices_transposed(
            b, buffer.values(step / Buffer::kBoxSteps).fragment(key, step % Buffer::kBoxSteps));
        multiply(o_accum + 8 * step, p + key / 4, b);
      }
    }
  }

 private:
  static RAPT_DEVICE void multiply(float* product, const uint32_t* a, const uint32_t (&b)[4]) {
    ptx::mma<E>(product, a, b);
    ptx::mma<E>(product + 4, a, b + 2);
  }
};

}  // namespace rapt::cuda::shorts
