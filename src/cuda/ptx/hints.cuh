// Compiler hints: everything whose only purpose is to steer nvcc or ptxas. None changes a result,
// except that wgmma needs fence_operand. warp_uniform (warp.cuh) also steers, but is a real
// broadcast.
//
// They were tuned with nvcc 13.0 for sm_90a. No time is on record for any hint alone, so each
// states what it prevents. With another compiler, build with RAPT_FAIL_ON_SPILL and compare times.
//
// Some hints need a zero that the compiler cannot see, and read it from blockIdx.y or blockIdx.z.
// That assumes a one-dimensional grid, which launch_kernel checks (runtime/launch.cpp).
#pragma once

#include "cuda/ptx/warp.cuh"

namespace rapt::cuda::hint {

// Two different hidden zeros. An array that is indexed through one stays in local memory. If it is
// read through one and written through the other, its loads are not all issued first. Without them
// the two-level accumulator takes registers, and the main loop spills.
RAPT_DEVICE uint32_t hidden_zero() { return blockIdx.z; }
RAPT_DEVICE uint32_t other_hidden_zero() { return blockIdx.y; }

// `value`, with a false dependency on `earlier`: it computes value ^ (earlier & 0). Without it
// ptxas runs the Hopper softmax's exponentials far ahead into spare registers, and then spills.
RAPT_DEVICE float after(float earlier, float value) {
  asm("lop3.b32 %0, %0, %1, %2, 0x78;" : "+f"(value) : "f"(earlier), "r"(hidden_zero()));
  return value;
}

// Keeps what is computed from `value` at this place. Hoisted out of a main loop, the results would
// hold registers for the whole loop.
RAPT_DEVICE int no_hoist(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// threadIdx.x, likewise.
RAPT_DEVICE uint32_t no_hoist_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Makes the wait for the loads behind `words` happen here. Later, it would also be a wait for every
// load that has been issued since.
RAPT_DEVICE void compute_now(uint4& words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
}

// The compiler moves no load or store across this. It emits no instruction. The Hopper producer
// uses it to finish a copy before the next step needs its few registers.
RAPT_DEVICE void memory_fence() { asm volatile("" ::: "memory"); }

// A harmless use of a word, which keeps a load that is only meant to warm a cache.
RAPT_DEVICE void keep_load(uint32_t word) {
  constexpr uint32_t kUnlikelyValue = 0x80000001;
  if (word == kUnlikelyValue) __nanosleep(0);
}

// After a branch that one lane took, tells the compiler that the warp is converged again.
RAPT_DEVICE void reconverge() { __syncwarp(); }

// base + index * stride, held to one 32 x 32 + 64-bit multiply-add. It finds each row in the direct
// decode's main loop.
RAPT_DEVICE const char* mad_wide(const char* base, uint32_t index, uint32_t stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(index), "r"(stride));
  return base;
}

// wgmma uses its registers asynchronously, which the compiler does not know. This keeps it from
// moving a use of them across a wgmma fence or wait.
template <int N>
RAPT_DEVICE void fence_operand(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i]));
}

template <int N>
RAPT_DEVICE void fence_operand(uint32_t (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i]));
}

}  // namespace rapt::cuda::hint
