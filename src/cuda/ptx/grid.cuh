// Programmatic dependent launch, and a warpgroup's share of the registers.
#pragma once

#include <cstdint>

#define RAPT_DEVICE __device__ __forceinline__

namespace rapt::cuda {

inline constexpr uint32_t kWholeWarp = ~0U;

RAPT_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % 32); }

// Tells the compiler that the whole warp has this value, so that it may use uniform registers.
template <class T>
RAPT_DEVICE T warp_uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

// Keeps what is computed from `value` where it stands. Hoisted out of a loop, it would hold registers.
RAPT_DEVICE int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

namespace ptx {

// Waits for the stream's earlier work, and lets the next kernel start up meanwhile.
RAPT_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <int Registers>
RAPT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
RAPT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace ptx
}  // namespace rapt::cuda
