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
  // It has variants for head sizes above 128, and for rows that are not whole chunks.
  static constexpr bool kTakesAnyRows = true;

  // The fewest that do not spill. The code for chips before Hopper needs more.
  static constexpr int registers(int architecture) {
    if (Dim <= 32) return architecture >= 90 ? 96 : 128;
    if (Dim <= 64) return architecture >= 90 ? 128 : 168;
    if (C::kIsWide) return 255;
    return Dim <= 96 || (C::kMayMovePieces && architecture >= 90) ? 168 : 200;
  }

  static RAPT_DEVICE void fence_loads() {}

  template <int N>
  static RAPT_DEVICE void qk(float (&scores)[N], uint32_t (&queries)[Dim / 4], Buffer buffer) {
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step)
      qk_step(scores, queries + 4 * step, buffer.keys(step / Buffer::kBoxSteps),
              step % Buffer::kBoxSteps);
  }

  // With Q in its tile, which leaves its registers to a wide O accumulator, or to pieces.
  template <int N>
  static RAPT_DEVICE void qk(float (&scores)[N], QueryTile<C> tile, Buffer buffer) {
#pragma unroll 1
    for (int box = 0; box < buffer.key_boxes; ++box, tile.address += QueryTile<C>::kBoxBytes) {
#pragma unroll
      for (int step = 0; step < Buffer::kBoxSteps; ++step) {
        uint32_t queries[4];
        ptx::load_matrices(queries, tile.fragment(0, step));
        qk_step(scores, queries, buffer.keys(box), step);
      }
    }
  }

  template <int N>
  static RAPT_DEVICE void pv(float (&o_accum)[Dim / 2], uint32_t (&p)[N], Buffer buffer) {
#pragma unroll
    for (int key = 0; key < 4 * N; key += kKeyStep) {
#pragma unroll
      for (int box = 0; box < Buffer::kBoxes; ++box) {
        if (!buffer.has_values(box)) break;
#pragma unroll
        for (int step = 0; step < Buffer::kBoxSteps; ++step) {
          uint32_t b[4];
          ptx::load_matrices_transposed(b, buffer.values(box).fragment(key, step));
          multiply(o_accum + 8 * (box * Buffer::kBoxSteps + step), p + key / 4, b);
        }
      }
    }
  }

 private:
  template <int N>
  static RAPT_DEVICE void qk_step(float (&scores)[N], const uint32_t* queries,
                                  typename Buffer::Box box, int step) {
#pragma unroll
    for (int key = 0; key < 2 * N; key += kKeyStep) {
      uint32_t b[4];
      ptx::load_matrices(b, box.row_fragment(key, step));
      multiply(scores + key / 2, queries, b);
    }
  }

  static RAPT_DEVICE void multiply(float* product, const uint32_t* a, const uint32_t (&b)[4]) {
    ptx::mma<E>(product, a, b);
    ptx::mma<E>(product + 4, a, b + 2);
  }
};

}  // namespace rapt::cuda::shorts
