// O += P V. The latent kernel's two consumer warpgroups share 64 rows, and each takes this for its
// own columns.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/latent/shared_storage.cuh"

namespace rapt::cuda::sm90::latent {

inline constexpr int kBoxSteps = Box::kSteps;      // of 16 columns, or 16 keys
inline constexpr int kBoxElements = kBoxSize / 2;  // a thread's share of a box of accumulators
inline constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
using Descriptor = ptx::Descriptor<Box::kSpan>;
using PFragments = uint32_t[4 * kBoxSteps];

// Issues O += P V for boxes Begin to End of those that start at `first`.
template <int Begin, int End, class C, int N>
RAPT_DEVICE void issue_pv(float (&o_accum)[N], PFragments& p, SharedStorage<C>& shared,
                          typename SharedStorage<C>::Position first) {
  hint::fence_operand(o_accum);
  hint::fence_operand(p);
  ptx::wgmma_fence();
#pragma unroll
  for (int box = Begin; box < End; ++box) {
    const auto values =
        Descriptor::of_uniform(shared.box((first + box).stage).address, Box::kBytes);
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step)
      ptx::wgmma<C::kElement, true>(
          reinterpret_cast<float(&)[kBoxElements]>(o_accum[box * kBoxElements]), p + 4 * step,
          values.at(step * 16 * Box::kSpan), true);
  }
  ptx::wgmma_commit();
}

// The same where the keys have scales, and to the end. load_p(step, is_last) gives four
// registers of P.
template <class C, int N, class LoadP>
RAPT_DEVICE void add_scaled_values(float (&o_accum)[N], LoadP load_p, const Arguments& arguments,
                                   SharedStorage<C>& shared,
                                   typename SharedStorage<C>::Position first) {
  constexpr int kEach = C::kScaleBoxes;
#pragma unroll
  for (int box = 0; box < N / kBoxElements; box += kEach) {
    PFragments p;
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step) {
      const uint4 pairs = load_p(step, box + kEach == N / kBoxElements && step == kBoxSteps - 1);
      const float4 scales = shared.scales_of_lane((first + box).stage, step);
      const auto scaled = [](uint32_t pair, float low, float high) {
        return ptx::pack<core::Element::bf16>(__uint_as_float(pair << 16) * low,
                                              __uint_as_float(pair & 0xFFFF0000) * high);
      };
      p[4 * step] = scaled(pairs.x, scales.x, scales.y);
      p[4 * step + 1] = scaled(pairs.y, scales.x, scales.y);
      p[4 * step + 2] = scaled(pairs.z, scales.z, scales.w);
      p[4 * step + 3] = scaled(pairs.w, scales.z, scales.w);
    }
    auto& own = reinterpret_cast<float(&)[kEach * kBoxElements]>(o_accum[box * kBoxElements]);
    issue_pv<0, kEach>(own, p, shared, first + box);
    ptx::wgmma_wait<0>();
    hint::fence_operand(own);
    hint::fence_operand(p);
    shared.release_boxes(arguments, first + box, kEach);
  }
}

}  // namespace rapt::cuda::sm90::latent
