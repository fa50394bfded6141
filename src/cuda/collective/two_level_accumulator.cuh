// Two-level accumulation. Tensor cores round each addition toward zero, which shrinks a sum over a
// million keys by more than float16's bound, and drops a faint key that follows a dominant one. So
// about every 2^14 keys the O accumulator is added, on the ordinary cores, to an outer accumulator
// in local memory, and starts again from zero.
#pragma once

#include "cuda/collective/softmax.cuh"

namespace rapt::cuda {

// What is due before a tile's PV matmul.
struct AccumFlush {
  bool adds_outer = false;  // add the outer accumulator to the O accumulator
  bool flushes = false;     // then move the sum out, and clear the O accumulator

  RAPT_DEVICE bool any() const { return adds_outer | flushes; }

  // For tile number `step` of a walk, whose tiles have Keys keys.
  template <int Keys>
  static RAPT_DEVICE AccumFlush at(uint32_t step, bool last) {
    constexpr uint32_t kPeriod = Keys > 64 ? 128 : 256;
    const bool ends_period = step % kPeriod == kPeriod - 1;
    return {step >= kPeriod && (ends_period || last), ends_period && !last};
  }
};

// The outer accumulator. It must be a variable of its own: as a member, it would take the other
// members into local memory.
template <int N>
class TwoLevelAccumulator {
 public:
  template <bool HasModifiers>
  RAPT_DEVICE void exchange(AccumFlush due, float (&o_accum)[N],
                            const Softmax<HasModifiers>& softmax) {
    const float4* from = vecs_ + hint::other_hidden_zero();
    float4* to = vecs_ + hint::hidden_zero();
    if (due.adds_outer) {
      const float4 old_max = from[N / 4];
      const float rescale[2] = {softmax.rescale_since(0, old_max.x),
                                softmax.rescale_since(1, old_max.y)};
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const float4 vec = from[i / 4];
        o_accum[i] += vec.x * rescale[0], o_accum[i + 1] += vec.y * rescale[0];
        o_accum[i + 2] += vec.z * rescale[1], o_accum[i + 3] += vec.w * rescale[1];
        to[i / 4] = {o_accum[i], o_accum[i + 1], o_accum[i + 2], o_accum[i + 3]};
      }
    } else if (due.flushes) {
#pragma unroll
      for (int i = 0; i < N; i += 4)
        to[i / 4] = {o_accum[i], o_accum[i + 1], o_accum[i + 2], o_accum[i + 3]};
    }
    if (!due.flushes) return;
    to[N / 4] = {softmax.row_max(0), softmax.row_max(1)};
    clear(o_accum);
  }

 private:
  float4 vecs_[N / 4 + 1];  // the last holds the two row maxima to which the rest refers
};

}  // namespace rapt::cuda
