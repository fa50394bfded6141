// Programmatic dependent launch (PDL), and other instructions that reach beyond one CTA.
#pragma once

#include "cuda/ptx/hints.cuh"

namespace rapt::cuda::ptx {

// Lets the stream's next kernel start up while this one still runs.
RAPT_DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the earlier kernels. Until then, global memory may be stale and must not be written.
RAPT_DEVICE void pdl_wait() {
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
  hint::keep_load(word);
}

// The first line of most kernels.
template <class... Argument>
RAPT_DEVICE void pdl_trigger_and_wait(const Argument&... argument) {
  pdl_trigger();
  (fetch_argument(argument), ...);
  pdl_wait();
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

}  // namespace rapt::cuda::ptx
