// Tensor cores round each addition toward zero, which shrinks a sum over a million keys by more
// than float16's bound, and drops a faint key that follows a dominant one. So after each stretch of
// about 2^14 keys the sums move to local memory, where ordinary additions gather them.
#pragma once

#include "cuda/collective/softmax.cuh"

namespace rapt::cuda {

// What is due before a tile's values are added.
struct Stowing {
  bool recalls = false;
  bool stows = false;

  RAPT_DEVICE bool any() const { return recalls | stows; }

  // For tile number `step` of a walk, whose tiles have Keys keys.
  template <int Keys>
  static RAPT_DEVICE Stowing at(uint32_t step, bool last) {
    constexpr uint32_t kStretch = Keys > 64 ? 128 : 256;
    const bool ends_stretch = step % kStretch == kStretch - 1;
    return {step >= kStretch && (ends_stretch || last), ends_stretch && !last};
  }
};

// It must be a variable of its own, or it would take its neighbours into local memory.
template <int N>
class TwoLevelAccumulator {
 public:
  template <bool General>
  RAPT_DEVICE void exchange(Stowing due, float (&sums)[N], const Softmax<General>& softmax) {
    // Both offsets are 0. Knowing that, the compiler would keep the sums in registers, or load them
    // all at once, and spill.
    const float4* from = fours_ + blockIdx.y;
    float4* to = fours_ + blockIdx.z;
    if (due.recalls) {
      const float4 tops = from[N / 4];
      const float shrink[2] = {softmax.shrink_since(0, tops.x), softmax.shrink_since(1, tops.y)};
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const float4 four = from[i / 4];
        sums[i] += four.x * shrink[0], sums[i + 1] += four.y * shrink[0];
        sums[i + 2] += four.z * shrink[1], sums[i + 3] += four.w * shrink[1];
        to[i / 4] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      }
    } else if (due.stows) {
#pragma unroll
      for (int i = 0; i < N; i += 4) to[i / 4] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    if (!due.stows) return;
    to[N / 4] = {softmax.top(0), softmax.top(1)};
    clear(sums);
  }

 private:
  float4 fours_[N / 4 + 1];
};

}  // namespace rapt::cuda
