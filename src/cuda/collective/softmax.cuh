// The running softmax of a warp's 16 rows.
#pragma once

#include <cfloat>

#include "cuda/collective/scores.cuh"

namespace rapt::cuda {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// Where a row's weights lie, in powers of 2. Its highest score gets the weight 2^lift, and the
// reference moves again once a weight would pass 2^limit. float16 has no numbers below 2^-24, so
// without a lift a long tail of faint keys would vanish.
struct WeightRange {
  float lift;
  float limit;
};

// A row's reference score moves only when a score passes it by far, so most tiles need neither a
// shuffle nor a rescale. Each row decides for itself: its bits do not depend on its neighbours.
template <bool General>
class Softmax {
 public:
  // From scores into exp2.
  static RAPT_DEVICE float scale_for(const Job& job) { return General ? kLog2E : job.scale_log2; }

  // Turns scores into weights for a matmul in E. Returns whether the sums of values must be
  // rescaled first.
  template <core::Element E, bool RoundToHalf = false, int N>
  RAPT_DEVICE bool weigh(float (&scores)[N], const Job& job) {
    constexpr WeightRange kRange =
        E == core::Element::f16 ? WeightRange{10, 15} : WeightRange{0, 7};
    const float scale = scale_for(job);
    float offset[2] = {offset_of(top_[0]), offset_of(top_[1])};
    const float high[2] = {highest(scores, 0), highest(scores, 1)};
    const auto exceeds = [&](int half) {
      return fmaf(high[half], scale, -offset[half]) > kRange.limit;
    };
    const bool unusual =
        __any_sync(kWholeWarp, exceeds(0) | exceeds(1) | is_huge(top_[0]) | is_huge(top_[1]));
    if (unusual) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        raise_top(half, high[half], scale, kRange);
        offset[half] = offset_of(top_[half]);
      }
      if (is_huge(top_[0]) | is_huge(top_[1])) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          if (is_huge(top_[half])) recentre(scores, half, scale), offset[half] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = ptx::exp2(fmaf(scores[i], scale, -offset[i / 2 % 2]));
    if constexpr (RoundToHalf) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = core::widen_f16(core::round_to_f16(scores[i]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sum_[half] += reduce_row(scores, half, [](float a, float b) { return a + b; });
    return unusual;
  }

  template <int N>
  RAPT_DEVICE void rescale(float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] *= shrink_[i / 2 % 2];
  }

  RAPT_DEVICE float top(int half) const { return top_[half]; }
  RAPT_DEVICE float shrink_since(int half, float old_top) const {
    return ptx::exp2((old_top - top_[half]) * (General ? kLog2E : 1));
  }

  RAPT_DEVICE core::SoftmaxState<float> total(int half) const {
    float sum = sum_[half] + __shfl_xor_sync(kWholeWarp, sum_[half], 1);
    sum += __shfl_xor_sync(kWholeWarp, sum, 2);
    return {General ? top_[half] : top_[half] * kLn2, sum};
  }

 protected:
  static RAPT_DEVICE float offset_of(float top) { return General ? __fmul_rn(top, kLog2E) : top; }

  // The fused multiply-add exposes the offset's rounding, which past this would spoil the weights.
  // Such a row subtracts its top first: a general one's may be the lowest float.
  static RAPT_DEVICE bool is_huge(float top) { return fabsf(top) > (General ? 0x1p8F : 0x1p20F); }

  template <int N>
  static RAPT_DEVICE float highest(const float (&scores)[N], int half) {
    return reduce_row(scores, half, [](float a, float b) { return fmaxf(a, b); });
  }

  RAPT_DEVICE void raise_top(int half, float high, float scale, WeightRange range) {
    high = fmaxf(high, __shfl_xor_sync(kWholeWarp, high, 1));
    high = fmaxf(high, __shfl_xor_sync(kWholeWarp, high, 2));
    const float old = top_[half];
    const float excess =
        General && is_huge(old) ? (high - old) * scale : fmaf(high, scale, -offset_of(old));
    if (excess > range.limit) {
      const float top = General ? high : __fmul_rn(high, scale);
      // A coarser top would round the lift, perhaps up.
      const bool lifts = range.lift != 0 && fabsf(top) < 0x1p20F;
      top_[half] = lifts ? top - range.lift * (General ? kLn2 : 1) : top;
    }
    shrink_[half] = shrink_since(half, old);
    sum_[half] = __fmul_rn(sum_[half], shrink_[half]);
  }

  // Afterwards the row's offset is 0.
  template <int N>
  RAPT_DEVICE void recentre(float (&scores)[N], int half, float scale) const {
    const float inverse = 1 / scale;
#pragma unroll
    for (int n = 0; n < N / 2; ++n) {
      float& score = scores[element_of(half, n)];
      score = General ? score - top_[half] : (__fmul_rn(score, scale) - top_[half]) * inverse;
    }
  }

  float top_[2] = {-FLT_MAX, -FLT_MAX};  // in exp2's units, or the scores' own if General
  float sum_[2] = {0, 0};                // over this lane's columns
  float shrink_[2] = {1, 1};
};

// Weights as the A operand of the second matmul, four registers for each 16 keys.
template <core::Element E, int N>
RAPT_DEVICE void pack_weights(uint32_t (&packed)[N / 2], const float (&weights)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) packed[i] = ptx::pack<E>(weights[2 * i], weights[2 * i + 1]);
}

template <class T, int N>
RAPT_DEVICE void clear(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) registers[i] = 0;
}

}  // namespace rapt::cuda
