// A step's two matmuls on wgmma. Each is waited for at once: other CTAs fill the time.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/narrow_wgmma.cuh"
#include "cuda/sm80/short/buffers.cuh"

namespace rapt::cuda::shorts {

template <class C>
struct WarpgroupMatmuls {
  using Config = C;
  using Buffer = KeyBuffer<C>;
  static constexpr core::Element E = C::kElement;
  static constexpr int Dim = C::kDim;
  using Descriptor = ptx::Descriptor<Buffer::kSpan>;
  static constexpr int kTeamWarps = 4;
  static constexpr int kMostStepKeys = C::kHasModifiers && Dim > 96 ? 32 : 64;
  static constexpr bool kHasUnmodifiedVariants = true;
  static constexpr bool kTakesAnyRows = false;

  // The fewest that do not spill.
  static constexpr int registers(int /*architecture*/) {
    return Dim <= 32 && !C::kHasModifiers ? 96 : Dim <= 64 ? 128 : 168;
  }

  static RAPT_DEVICE void fence_loads() { ptx::fence_proxy_async(); }

  template <int N>
  static RAPT_DEVICE void qk(float (&scores)[N], uint32_t (&queries)[Dim / 4], Buffer buffer) {
    const auto keys = Descriptor::of_uniform(buffer.keys(0).address, 0);
    hint::fence_operand(queries);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step)
      ptx::wgmma<E>(
          scores, queries + 4 * step,
          keys.at(step / Buffer::kBoxSteps * buffer.box_bytes + step % Buffer::kBoxSteps * 32),
          step > 0);
    finish(scores);
  }

  template <int N>
  static RAPT_DEVICE void pv(float (&o_accum)[Dim / 2], uint32_t (&p)[N], Buffer buffer) {
    const auto values = Descriptor::of_uniform(buffer.values(0).address, buffer.box_bytes);
    hint::fence_operand(o_accum);
    hint::fence_operand(p);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < 4 * N; key += kKeyStep)
      ptx::wgmma<E, true>(o_accum, p + key / 4, values.at(key * Buffer::kSpan), true);
    finish(o_accum);
  }

 private:
  template <int N>
  static RAPT_DEVICE void finish(float (&product)[N]) {
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    hint::fence_operand(product);
  }
};

}  // namespace rapt::cuda::shorts
