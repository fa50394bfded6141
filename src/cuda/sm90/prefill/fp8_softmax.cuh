// The softmax after an FP8 QK. It is speculative too, but turns the scores into P in place, so it
// need not wait for the PV matmul that still reads the last P. A P that turns out too large for
// float16 is scaled down, and packed again.
#pragma once

#include "cuda/collective/softmax.cuh"

namespace rapt::cuda::sm90 {

class Fp8Softmax : public Softmax<false> {
 public:
  // Whether every row of the warp has a row max. If not, a tile starts with find_row_max().
  RAPT_DEVICE bool has_row_max() const { return stage_ == Stage::has_row_max; }

  // Whether the FP8 matmul is too coarse for the warp's rows, which lasts to the end of the work
  // tile. Each tile's P must then come from take_exact_scores().
  RAPT_DEVICE bool needs_exact_scores() const { return stage_ == Stage::exact; }
  RAPT_DEVICE void ask_for_exact_scores() { stage_ = Stage::exact; }

  // After this and the two that raise a row max below, the O accumulator must be rescaled. This one
  // and lower_p() change nothing where they ask for exact scores.
  template <int N>
  RAPT_DEVICE void find_row_max(const float (&scores)[N], RowScales scales,
                                const core::Sequence& sequence) {
    float high[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      high[r] = max_over_quad(lane_max(scores, r));
      if (row_max_[r] != -FLT_MAX) high[r] = -INFINITY;
    }
    const auto is_large = [&](int r) {
      return fabsf(high[r] * scales.of[r]) > kMostScore & high[r] != -INFINITY;
    };
    if (__any_sync(kWholeWarp, needs_exact_scores() | is_large(0) | is_large(1))) [[unlikely]]
      return ask_for_exact_scores();
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (high[r] > -INFINITY) row_max_[r] = high[r] * scales.of[r] - lift_for(sequence);
    rescale_factor_[0] = rescale_factor_[1] = 1;  // a row without a row max has no sums yet
    if (__all_sync(kWholeWarp, fminf(row_max_[0], row_max_[1]) != -FLT_MAX))
      stage_ = Stage::has_row_max;
  }

  // These two turn the scores into P, and pack it. Only the second needs the last P's registers.
  template <int Early, int N>
  RAPT_DEVICE void begin_p(float (&scores)[N], RowScales scales) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      scores[i] = fmaf(scores[i], scales.of[Fragment::row(i)], -row_max_[Fragment::row(i)]);
#pragma unroll
    for (int i = 0; i < Early; ++i) scores[i] = ptx::exp2(scores[i]);
  }

  template <int Early, int N>
  RAPT_DEVICE void finish_p(uint32_t (&packed)[N / 2], float (&scores)[N]) {
#pragma unroll
    for (int i = Early; i < N; ++i) scores[i] = ptx::exp2(scores[i]);
    pack(packed, scores);
  }

  // Packs P as the A operand of the PV matmul. A lane adds up a tile's P in float16, two at a time,
  // which is far finer than FP8 inputs.
  template <int N>
  RAPT_DEVICE void pack(uint32_t (&packed)[N / 2], const float (&p)[N]) {
    pack_p<core::Element::f16>(packed, p);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const auto pair = reinterpret_cast<const __half2&>(packed[i]);
      tile_sums_[i % 2] = i < 2 ? pair : tile_sums_[i % 2] + pair;
    }
  }

  // One vote serves for both.
  RAPT_DEVICE bool overflowed_or(bool other) const {
    return __any_sync(kWholeWarp, other | !__hbleu2(__hmax2(tile_sums_[0], tile_sums_[1]),
                                                    __float2half2_rn(kMostTileSum)));
  }

  // After an overflow, raises the row maxima, and scales P down to match.
  template <int N>
  RAPT_DEVICE void lower_p(float (&p)[N], const core::Sequence& sequence) {
    float rise[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      rise[r] = fmaxf(__log2f(max_over_quad(lane_max(p, r))) - lift_for(sequence), 0);
    const auto is_large = [&](int r) { return fmaxf(row_max_[r], 0) + rise[r] > kMostScore; };
    if (__any_sync(kWholeWarp, needs_exact_scores() | is_large(0) | is_large(1)))
      return ask_for_exact_scores();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float old = row_max_[r];
      row_max_[r] += rise[r];
      rescale_factor_[r] = rescale_since(r, old);
      row_sum_[r] *= rescale_factor_[r];
    }
    rescale(p);
  }

  // Turns scores of any size, in exp2's units, into P.
  template <int N>
  RAPT_DEVICE void take_exact_scores(float (&scores)[N], const core::Sequence& sequence) {
    const float lift = lift_for(sequence);
#pragma unroll
    for (int r = 0; r < 2; ++r) raise_row_max(r, lane_max(scores, r), 1, {lift, lift + 0.5F});
    begin_p<N>(scores, {{1, 1}});
  }

  RAPT_DEVICE void commit_row_sum() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      row_sum_[r] += __low2float(tile_sums_[r]) + __high2float(tile_sums_[r]);
      tile_sums_[r] = {};
    }
  }

 private:
  enum class Stage { has_row_max, lacks_row_max, exact };

  // In exp2's units. It is a score of 83, where normally distributed inputs reach 6. A rise by so
  // much still has a rescale factor that is a normal float.
  static constexpr float kMostScore = 120;
  // Inside float16's range, and more than 16 values of P add up to under a true row max.
  static constexpr float kMostTileSum = 0x1.Ep15F;

  // A higher lift keeps more of a faint tail, and leaves less room before lower_p().
  static RAPT_DEVICE float lift_for(const core::Sequence& sequence) {
    constexpr int kManyKeys = 1 << 14;
    return sequence.keys.size() > kManyKeys ? 10 : 6;
  }

  static RAPT_DEVICE float max_over_quad(float own) {
    own = fmaxf(own, __shfl_xor_sync(kWholeWarp, own, 1));
    return fmaxf(own, __shfl_xor_sync(kWholeWarp, own, 2));
  }

  __half2 tile_sums_[2]{};  // by this tile, over this lane's columns
  Stage stage_ = Stage::lacks_row_max;
};

}  // namespace rapt::cuda::sm90
