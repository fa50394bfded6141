// The online softmax of a warp's 16 rows.
#pragma once

#include <cfloat>

#include "cuda/collective/scores.cuh"

namespace rapt::cuda {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// The range of a row's P, as exponents of 2. The score that sets the row max gets P = 2^lift, and
// the row max moves again once a P would pass 2^limit. float16 has no numbers below 2^-24, so
// without a lift a long tail of faint keys would vanish.
struct PRange {
  float lift;
  float limit;
};

// The row max is lazy: it moves only when a score passes it by far, so most tiles need neither a
// shuffle nor a rescale. Each row decides for itself, so its bits do not depend on its neighbours.
template <bool HasModifiers>
class Softmax {
 public:
  // The factor from scores to exp2's argument.
  static RAPT_DEVICE float scale_for(const Job& job) {
    return HasModifiers ? kLog2E : job.scale_log2;
  }

  // Turns scores into P, in place, for a matmul in E. Returns whether the O accumulator must be
  // rescaled before that matmul. With RoundToHalf, the row sum adds up P as float16 has it.
  template <core::Element E, bool RoundToHalf = false, int N>
  RAPT_DEVICE bool compute_p(float (&scores)[N], const Job& job) {
    constexpr PRange kRange = E == core::Element::f16 ? PRange{10, 15} : PRange{0, 7};
    const float scale = scale_for(job);
    float offset[2] = {offset_of(row_max_[0]), offset_of(row_max_[1])};
    const float tile_max[2] = {lane_max(scores, 0), lane_max(scores, 1)};
    const auto exceeds = [&](int r) { return fmaf(tile_max[r], scale, -offset[r]) > kRange.limit; };
    const bool needs_rescale = __any_sync(
        kWholeWarp, exceeds(0) | exceeds(1) | is_huge(row_max_[0]) | is_huge(row_max_[1]));
    if (needs_rescale) [[unlikely]] {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        raise_row_max(r, tile_max[r], scale, kRange);
        offset[r] = offset_of(row_max_[r]);
      }
      if (is_huge(row_max_[0]) | is_huge(row_max_[1])) {
#pragma unroll
        for (int r = 0; r < 2; ++r)
          if (is_huge(row_max_[r])) recentre(scores, r, scale), offset[r] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
      scores[i] = ptx::exp2(fmaf(scores[i], scale, -offset[Fragment::row(i)]));
    if constexpr (RoundToHalf) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = core::widen_f16(core::round_to_f16(scores[i]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r)
      row_sum_[r] += reduce_row(scores, r, [](float a, float b) { return a + b; });
    return needs_rescale;
  }

  template <int N>
  RAPT_DEVICE void rescale(float (&o_accum)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) o_accum[i] *= rescale_factor_[Fragment::row(i)];
  }

  RAPT_DEVICE float row_max(int r) const { return row_max_[r]; }
  // The rescale factor for what was accumulated under an earlier row max.
  RAPT_DEVICE float rescale_since(int r, float old_max) const {
    return ptx::exp2((old_max - row_max_[r]) * (HasModifiers ? kLog2E : 1));
  }

  // Reduces the row sum over the quad. The row max comes out in natural units.
  RAPT_DEVICE core::SoftmaxState<float> state(int r) const {
    float sum = row_sum_[r] + __shfl_xor_sync(kWholeWarp, row_sum_[r], 1);
    sum += __shfl_xor_sync(kWholeWarp, sum, 2);
    return {HasModifiers ? row_max_[r] : row_max_[r] * kLn2, sum};
  }

 protected:
  static RAPT_DEVICE float offset_of(float row_max) {
    return HasModifiers ? __fmul_rn(row_max, kLog2E) : row_max;
  }

  // The fused multiply-add exposes the rounding of the offset, which past this size would spoil P.
  // Such a row subtracts its row max first. With a bias, the row max may be the lowest float.
  static RAPT_DEVICE bool is_huge(float row_max) {
    return fabsf(row_max) > (HasModifiers ? 0x1p8F : 0x1p20F);
  }

  template <int N>
  static RAPT_DEVICE float lane_max(const float (&scores)[N], int r) {
    return reduce_row(scores, r, [](float a, float b) { return fmaxf(a, b); });
  }

  RAPT_DEVICE void raise_row_max(int r, float tile_max, float scale, PRange range) {
    tile_max = fmaxf(tile_max, __shfl_xor_sync(kWholeWarp, tile_max, 1));
    tile_max = fmaxf(tile_max, __shfl_xor_sync(kWholeWarp, tile_max, 2));
    const float old = row_max_[r];
    const float excess = HasModifiers && is_huge(old) ? (tile_max - old) * scale
                                                      : fmaf(tile_max, scale, -offset_of(old));
    if (excess > range.limit) {
      const float row_max = HasModifiers ? tile_max : __fmul_rn(tile_max, scale);
      // A larger row max is too coarse: it would round the lift, perhaps up.
      const bool lifts = range.lift != 0 && fabsf(row_max) < 0x1p20F;
      row_max_[r] = lifts ? row_max - range.lift * (HasModifiers ? kLn2 : 1) : row_max;
    }
    rescale_factor_[r] = rescale_since(r, old);
    row_sum_[r] = __fmul_rn(row_sum_[r], rescale_factor_[r]);
  }

  // Subtracts the row max from the row's scores, whose offset is then 0.
  template <int N>
  RAPT_DEVICE void recentre(float (&scores)[N], int r, float scale) const {
    const float inverse = 1 / scale;
#pragma unroll
    for (int n = 0; n < N / 2; ++n) {
      float& score = scores[Fragment::index(r, n)];
      score =
          HasModifiers ? score - row_max_[r] : (__fmul_rn(score, scale) - row_max_[r]) * inverse;
    }
  }

  float row_max_[2] = {-FLT_MAX, -FLT_MAX};  // in exp2's units; in natural ones with HasModifiers
  float row_sum_[2] = {0, 0};                // over this lane's columns
  float rescale_factor_[2] = {1, 1};
};

// Packs P as the A operand of the PV matmul, four registers for each 16 keys.
template <core::Element E, int N>
RAPT_DEVICE void pack_p(uint32_t (&packed)[N / 2], const float (&p)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) packed[i] = ptx::pack<E>(p[2 * i], p[2 * i + 1]);
}

template <class T, int N>
RAPT_DEVICE void clear(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) registers[i] = 0;
}

}  // namespace rapt::cuda
