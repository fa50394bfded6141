// The float32 kernel's two matmuls on wgmma, each as three products of float16 terms.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm80/float32/operands.cuh"

namespace rapt::cuda::ptx {

// clang-format off
#define RAPT_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define RAPT_ACCUM_16 RAPT_EIGHT(0), RAPT_EIGHT(8)
RAPT_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
// clang-format on

}  // namespace rapt::cuda::ptx

namespace rapt::cuda::float32 {

// As WarpMatmuls, but the other work runs while the tensor cores do. The small products are added
// first, where the tensor cores' truncation costs nothing.
struct WarpgroupMatmuls {
  static constexpr int kTileAlignment = 1024;
  static constexpr bool kTakesAnyType = false;

  static RAPT_DEVICE void publish_tile() {
    ptx::fence_proxy_async();
    __syncthreads();
  }

  template <int N, class Queries, class Tile, class Work>
  static RAPT_DEVICE void multiply_keys(float (&dots)[N], const Queries& queries, Tile keys,
                                        bool /*has_rows*/, Work work) {
    constexpr int kSteps = Queries::kSteps;
    const ptx::Descriptor<128> b(keys.address, 16);
    Terms a[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) a[step] = queries.terms(step);
    fence(a);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::wgmma<E>(dots, a[step].low, b.at(Tile::step_offset(step)), step > 0);
      ptx::wgmma<E>(dots, a[step].high, b.at(Tile::step_offset(kSteps + step)), true);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::wgmma<E>(dots, a[step].high, b.at(Tile::step_offset(step)), true);
    ptx::wgmma_commit();
    work();
    ptx::wgmma_wait<0>();
    hint::fence_operand(dots);
    fence(a);
  }

  // The registers hold a product of 64 columns, so the widest slice takes two.
  template <int N, int Keys, class Tile, class First, class Second>
  static RAPT_DEVICE void multiply_values(float (&o_accum)[N], Weights<Keys>& p, Tile values,
                                          bool /*has_rows*/, First first_work, Second second_work) {
    constexpr int kColumns = 2 * N;
    if constexpr (kColumns <= 64) {
      multiply_columns<kColumns>(o_accum, p, values, 0, [&] { first_work(), second_work(); });
    } else {
      multiply_columns<kColumns>(o_accum, p, values, 0, first_work);
      multiply_columns<kColumns>(o_accum, p, values, 64, second_work);
    }
  }

 private:
  static constexpr core::Element E = core::Element::f16;

  template <int Steps>
  static RAPT_DEVICE void fence(Terms (&terms)[Steps]) {
#pragma unroll
    for (Terms& each : terms) hint::fence_operand(each.high), hint::fence_operand(each.low);
  }

  template <int Columns, int Keys, class Tile, class Work>
  static RAPT_DEVICE void multiply_columns(float* o_accum, Weights<Keys>& p, Tile values,
                                           int first_column, Work work) {
    constexpr int kSteps = Keys / 16;
    float product[core::lesser(Columns, 64) / 2];
    const ptx::Descriptor<128> b(values.address, Tile::kBoxBytes);
    const auto at = [&](int step, int column) {
      return b.at(Tile::step_offset(column / 16) + step * 16 * Tile::kSpan);
    };
    fence(p.terms);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::wgmma<E, true>(product, p.terms[step].low, at(step, first_column), step > 0);
      ptx::wgmma<E, true>(product, p.terms[step].high, at(step, Columns + first_column), true);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::wgmma<E, true>(product, p.terms[step].high, at(step, first_column), true);
    ptx::wgmma_commit();
    work();
    ptx::wgmma_wait<0>();
    hint::fence_operand(product);
    fence(p.terms);
    p.template accumulate<core::lesser(Columns, 64) / 2>(o_accum + first_column / 2, product);
  }
};

}  // namespace rapt::cuda::float32
