// What takes the place of cuda/sm100/prefill/instructions.cuh under RAPT_SM100_ON_MODEL: the same
// functions for Hopper, over the model of tcgen05.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/tcgen05_descriptors.hpp"
#include "cuda/runtime/launch.hpp"
#include "tcgen05/device.cuh"

namespace rapt::cuda::sm100 {

namespace model = tcgen05_model;

namespace chip {

template <auto Kernel, class Argument>
void launch_kernel(const Grid& grid, const Argument& argument, const core::Launch& launch) {
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  model::before_launch(grid.ctas, grid.threads, stream);
  cuda::launch_kernel<Kernel>(grid, argument, launch);
  if (const std::string fault = model::after_launch(stream); !fault.empty())
    throw core::Error(core::Fault::device, "the model of tcgen05 found a fault: " + fault);
}

class Barrier {
 public:
  RAPT_DEVICE void init(int arrivals) { model::mbarrier_init(address(), arrivals); }
  RAPT_DEVICE void arrive() { model::mbarrier_arrive(true, address()); }
  RAPT_DEVICE void arrive_expecting(int bytes) {
    model::mbarrier_arrive(true, address(), 1, bytes);
  }
  RAPT_DEVICE void wait(uint32_t parity) { model::mbarrier_wait(address(), parity); }
  RAPT_DEVICE uint32_t address() const { return ptx::shared_address(&state_); }

 private:
  uint64_t state_;
};

RAPT_DEVICE void fence_barrier_init() { model::fence_mbarrier_init(); }
using model::fence_proxy_async;

// The model's calls need a stack, so all warps keep the registers that they start with.
template <int Registers>
RAPT_DEVICE void setmaxnreg_dec() {}
template <int Registers>
RAPT_DEVICE void setmaxnreg_inc() {}

RAPT_DEVICE void sync_cta() {
  __syncwarp();
  model::bar_sync(0, blockDim.x);
}
RAPT_DEVICE void end_thread() { model::finish(); }

RAPT_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Barrier& landed, int bytes,
                          int column, int head, int token, int outer) {
  model::tma_load(true, to, &map, landed.address(), bytes, column, head, token, outer);
}

RAPT_DEVICE float2 add(float2 a, float2 b) { return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y)}; }
RAPT_DEVICE float2 multiply(float2 a, float2 b) {
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y)};
}
RAPT_DEVICE float2 fma(float2 a, float2 b, float2 c) {
  return {__fmaf_rn(a.x, b.x, c.x), __fmaf_rn(a.y, b.y, c.y)};
}

}  // namespace chip

namespace tcgen05 {

using namespace ptx::tcgen05;

// As elect.sync, it converges the warp.
RAPT_DEVICE bool is_elected() {
  __syncwarp();
  return lane_id() == 0;
}

RAPT_DEVICE void allocate(uint32_t& address) {
  model::alloc(ptx::shared_address(&address), kColumns);
  model::relinquish_alloc_permit();
}

RAPT_DEVICE void deallocate(uint32_t address) { model::dealloc(address, kColumns); }

template <int N>
RAPT_DEVICE void load(float (&to)[N], uint32_t address) {
  uint32_t words[N];
  model::ld_32x32b(address, words, N);
  model::wait_ld();
#pragma unroll
  for (int i = 0; i < N; ++i) to[i] = __uint_as_float(words[i]);
}

template <int N>
RAPT_DEVICE void store(uint32_t address, const uint32_t (&from)[N]) {
  model::st_32x32b(address, from, N);
}

RAPT_DEVICE void wait_for_stores() { model::wait_st(); }
RAPT_DEVICE void fence_before_sync() { model::fence_before_thread_sync(); }
RAPT_DEVICE void fence_after_sync() { model::fence_after_thread_sync(); }

template <class A, class... Scales>
RAPT_DEVICE void mma(uint32_t d, A a, uint64_t b, uint32_t instruction, bool adds,
                     Scales... scales) {
  constexpr auto kKind = sizeof...(Scales) > 0 ? model::Kind::mxf8f6f4 : model::Kind::f16;
  model::mma(is_elected(), kKind, d, a, sizeof(A) == 4, b, instruction, adds, scales...);
}

RAPT_DEVICE void copy_scales(uint32_t to, uint64_t from) {
  model::cp_32x128b_warpx4(is_elected(), to, from);
}

RAPT_DEVICE void commit(chip::Barrier& barrier) { model::commit(is_elected(), barrier.address()); }

}  // namespace tcgen05
}  // namespace rapt::cuda::sm100
