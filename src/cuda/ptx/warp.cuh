// A thread's place in its warp, and ways to steer the compiler and its use of registers.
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

RAPT_DEVICE int warp_id() { return warp_uniform(static_cast<int>(threadIdx.x / 32)); }

// Keeps what is computed from `value` where it stands. Hoisted out of a loop, it would hold
// registers.
RAPT_DEVICE int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The block's one T, which nothing has constructed.
template <class T>
RAPT_DEVICE T& in_shared_memory() {
  __shared__ __align__(16) char memory[sizeof(T)];
  return reinterpret_cast<T&>(memory);
}

namespace ptx {

// The compiler moves no load or store across this.
RAPT_DEVICE void keep_order() { asm volatile("" ::: "memory"); }

// threadIdx.x, from which nothing is worked out ahead and kept in registers.
RAPT_DEVICE uint32_t unhoisted_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// `value`, but not before `earlier` is known. The grid has one layer, which the compiler cannot
// see.
RAPT_DEVICE float after(float earlier, float value) {
  asm("lop3.b32 %0, %0, %1, %2, 0x78;" : "+f"(value) : "f"(earlier), "r"(blockIdx.z));
  return value;
}

// A harmless use, which keeps the load of a word.
RAPT_DEVICE void use(uint32_t word) {
  if (word == 0x80000001) __nanosleep(0);
}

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
