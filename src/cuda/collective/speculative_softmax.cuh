// A softmax that looks for no maximum once a row has a top. It leaves the scores as they are, and
// weighs them again if a row's weights add up to too much.
#pragma once

#include "cuda/collective/softmax.cuh"

namespace rapt::cuda {

template <core::Element E, bool General>
class SpeculativeSoftmax : public Softmax<General> {
  using Base = Softmax<General>;

 public:
  // Whether each row of the warp has a top that is not huge. If not, a tile starts with settle().
  RAPT_DEVICE bool settled() const { return settled_; }

  // After this or correct(), the sums of values must be rescaled.
  template <int N>
  RAPT_DEVICE void settle(float (&scores)[N], RowScales scales, const core::Sequence& sequence) {
    raise(scores, scales, sequence, {!trusts(0), !trusts(1)});
  }

  // Packs the weights as the A operand of the second matmul. `a_sum` is a result of the last one.
  template <int N>
  RAPT_DEVICE void weigh(uint32_t (&weights)[N / 2], const float (&scores)[N], RowScales scales,
                         float a_sum) {
    float offset[2] = {offset_of(0), offset_of(1)};
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int half = i / 2 % 2;
      // Left alone, the assembler runs far ahead into spare registers, and then spills.
      if (i / 4 == 2) offset[half] = ptx::after(a_sum, offset[half]);
      if (i / 4 == N / 8 + 1)
        offset[half] = ptx::after(__uint_as_float(weights[i / 4]), offset[half]);
      const float low = ptx::exp2(fmaf(scores[i], scales.of[half], -offset[half]));
      const float high = ptx::exp2(fmaf(scores[i + 1], scales.of[half], -offset[half]));
      added_[half] = (i < 4 ? low : added_[half] + low) + high;
      weights[i / 2] = ptx::pack<E>(low, high);
    }
  }

  RAPT_DEVICE bool overflowed() const {
    return __any_sync(kWholeWarp, fmaxf(added_[0], added_[1]) > kMostAdded);
  }

  // Raises the rows that overflowed. The tile must then be weighed again.
  template <int N>
  RAPT_DEVICE void correct(float (&scores)[N], RowScales scales, const core::Sequence& sequence) {
    const auto overflows = [&](int half) {
      const uint32_t lanes = __ballot_sync(kWholeWarp, added_[half] > kMostAdded);
      return trusts(half) && (lanes >> (lane_id() & ~3) & 15) != 0;
    };
    raise(scores, scales, sequence, {overflows(0), overflows(1)});
  }

  RAPT_DEVICE void keep_weights() {
#pragma unroll
    for (int half = 0; half < 2; ++half) this->sum_[half] += added_[half];
  }

 private:
  // Inside float16, and more than a lane's 32 weights can reach within their limit.
  static constexpr float kMostAdded = E == core::Element::f16 ? 0x1.Ep15F : 0x1p14F;

  // A higher lift leaves less room before a tile must be weighed again. That pays over many keys.
  static RAPT_DEVICE WeightRange range_for(const core::Sequence& sequence) {
    if (E != core::Element::f16) return {0, 7};
    const float lift = sequence.keys.end - sequence.keys.begin > 1 << 14 ? 10 : 8;
    return {lift, lift + 0.5F};
  }

  RAPT_DEVICE bool trusts(int half) const { return !Base::is_huge(this->top_[half]); }
  RAPT_DEVICE float offset_of(int half) const {
    return trusts(half) ? Base::offset_of(this->top_[half]) : 0;
  }

  template <int N>
  RAPT_DEVICE void raise(float (&scores)[N], RowScales scales, const core::Sequence& sequence,
                         const bool (&rows)[2]) {
    static_assert(N <= 64);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float high = Base::highest(scores, half);
      this->raise_top(half, rows[half] ? high : -INFINITY, scales.of[half], range_for(sequence));
    }
    settled_ = __all_sync(kWholeWarp, trusts(0) & trusts(1));
    if (settled_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (rows[half] && !trusts(half)) this->recentre(scores, half, scales.of[half]);
  }

  float added_[2] = {0, 0};  // by this tile, over this lane's columns
  bool settled_ = false;
};

}  // namespace rapt::cuda
