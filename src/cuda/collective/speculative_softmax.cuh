// A speculative (stale-max) softmax. Once a row has a row max, later tiles compute P against it
// without looking for their own maximum. The scores are kept, so that P can be recomputed if its
// sum turns out too large.
#pragma once

#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/convert.cuh"

namespace rapt::cuda {

// Lift is float16's for a sequence of ordinary length.
template <core::Element E, bool HasModifiers, int Lift>
class SpeculativeSoftmax : public Softmax<HasModifiers> {
  using Base = Softmax<HasModifiers>;

 public:
  // Whether every row of the warp has a usable row max. If not, a tile starts with find_row_max().
  RAPT_DEVICE bool has_row_max() const { return has_row_max_; }

  // After this or raise_overflowed(), the O accumulator must be rescaled.
  template <int N>
  RAPT_DEVICE void find_row_max(float (&scores)[N], RowScales scales,
                                const core::Sequence& sequence) {
    raise(scores, scales, sequence, {!is_usable(0), !is_usable(1)});
  }

  // Computes P, packed as the A operand of the PV matmul. `an_accum` is any result of the previous
  // PV matmul, and only paces the instructions, where registers are short.
  template <bool Paced = true, int N>
  RAPT_DEVICE void compute_p(uint32_t (&p)[N / 2], const float (&scores)[N], RowScales scales,
                             float an_accum) {
    float offset[2] = {offset_of(0), offset_of(1)};
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int r = Fragment::row(i);
      // Two false dependencies keep the exponentials from running ahead.
      if (Paced && i / 4 == 2) offset[r] = hint::after(an_accum, offset[r]);
      if (Paced && i / 4 == N / 8 + 1)
        offset[r] = hint::after(__uint_as_float(p[i / 4]), offset[r]);
      const float low = ptx::exp2(fmaf(scores[i], scales.of[r], -offset[r]));
      const float high = ptx::exp2(fmaf(scores[i + 1], scales.of[r], -offset[r]));
      p[i / 2] = ptx::pack<E>(low, high);
      tile_sum_[r] = (i < 4 ? low : tile_sum_[r] + low) + high;
    }
  }

  RAPT_DEVICE bool overflowed() const {
    return __any_sync(kWholeWarp, fmaxf(tile_sum_[0], tile_sum_[1]) > kMostTileSum);
  }

  // Raises the row max of the rows that overflowed. P must then be recomputed.
  template <int N>
  RAPT_DEVICE void raise_overflowed(float (&scores)[N], RowScales scales,
                                    const core::Sequence& sequence) {
    const auto overflows = [&](int r) {
      const uint32_t lanes = __ballot_sync(kWholeWarp, tile_sum_[r] > kMostTileSum);
      constexpr uint32_t kQuad = 0b1111;
      return is_usable(r) && (lanes >> (lane_id() & ~3) & kQuad) != 0;
    };
    raise(scores, scales, sequence, {overflows(0), overflows(1)});
  }

  RAPT_DEVICE void commit_row_sum() {
#pragma unroll
    for (int r = 0; r < 2; ++r) this->row_sum_[r] += tile_sum_[r];
  }

 private:
  // Inside float16's range, and more than a lane's 32 values of P can add up to within their limit.
  static constexpr float kMostTileSum = E == core::Element::f16 ? 0x1.Ep15F : 0x1p14F;

  // A higher lift leaves less room before P must be recomputed. That pays only over many keys.
  static RAPT_DEVICE PRange range_for(const core::Sequence& sequence) {
    if (E != core::Element::f16) return {0, 7};
    constexpr int kManyKeys = 1 << 14;
    const float lift = sequence.keys.end - sequence.keys.begin > kManyKeys ? 10 : Lift;
    return {lift, lift + 0.5F};
  }

  RAPT_DEVICE bool is_usable(int r) const { return !Base::is_huge(this->row_max_[r]); }
  RAPT_DEVICE float offset_of(int r) const {
    return is_usable(r) ? Base::offset_of(this->row_max_[r]) : 0;
  }

  template <int N>
  RAPT_DEVICE void raise(float (&scores)[N], RowScales scales, const core::Sequence& sequence,
                         const bool (&rows)[2]) {
    static_assert(N <= 64);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float high = Base::lane_max(scores, r);
      this->raise_row_max(r, rows[r] ? high : -INFINITY, scales.of[r], range_for(sequence));
    }
    has_row_max_ = __all_sync(kWholeWarp, is_usable(0) & is_usable(1));
    if (has_row_max_) return;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (rows[r] && !is_usable(r)) this->recentre(scores, r, scales.of[r]);
  }

  float tile_sum_[2] = {0, 0};  // by this tile, over this lane's columns
  bool has_row_max_ = false;
};

}  // namespace rapt::cuda
