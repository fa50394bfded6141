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

// Lets the next kernel start up beside this one.
RAPT_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, global memory may be stale and must not be written.
RAPT_DEVICE void await_earlier_writes() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Fetches all of a kernel's argument at once. Left to itself, the kernel would miss the constant
// cache line by line.
template <class Argument>
RAPT_DEVICE void fetch_argument(const Argument& argument) {
  constexpr uint32_t kLine = 64;
  const uint32_t byte = threadIdx.x * kLine / 4 % sizeof(Argument) / kLine * kLine;
  const int word = reinterpret_cast<const int*>(&argument)[byte / 4];
  if (word == INT32_MIN + 1) __nanosleep(0);  // a harmless use, which keeps the load
}

// How a kernel starts.
template <class... Argument>
RAPT_DEVICE void await_earlier_kernels(const Argument&... argument) {
  admit_next_kernel();
  (fetch_argument(argument), ...);
  await_earlier_writes();
}

RAPT_DEVICE void prefetch_to_l2(const void* address, bool wanted = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address),
               "r"(int{wanted}));
}

RAPT_DEVICE uint64_t increment_in_order(void* word) {
  uint64_t seen;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(seen) : "l"(word) : "memory");
  return seen;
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
