// A thread's place in its warp, static shared variables, and warpgroups' register budgets.
#pragma once

#include <cstdint>

#define RAPT_DEVICE __device__ __forceinline__

namespace rapt::cuda {

inline constexpr uint32_t kWholeWarp = ~0U;

RAPT_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % 32); }

// Lane 0's value. The compiler then knows that it is warp-uniform, and may use a uniform register.
template <class T>
RAPT_DEVICE T warp_uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

RAPT_DEVICE int warp_id() { return warp_uniform(static_cast<int>(threadIdx.x / 32)); }

// The CTA's one T in shared memory. No constructor has run on it.
template <class T>
RAPT_DEVICE T& in_shared_memory() {
  __shared__ __align__(16) char memory[sizeof(T)];
  return reinterpret_cast<T&>(memory);
}

namespace ptx {

template <int Registers>
RAPT_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
RAPT_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace ptx
}  // namespace rapt::cuda
