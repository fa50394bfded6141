// All that the SM100 prefill needs beyond ordinary instructions. A test build puts a software model
// in its place, so that the rest runs on Hopper.
#pragma once

#ifdef RAPT_SM100_ON_MODEL
#include "sm100/instructions_on_model.cuh"
#else
#include "cuda/ptx/tcgen05.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::sm100 {

namespace tcgen05 = ptx::tcgen05;

namespace chip {

using cuda::launch_kernel;
using ptx::Barrier;
using ptx::fence_barrier_init;
using ptx::fence_proxy_async;
using ptx::setmaxnreg_dec;
using ptx::setmaxnreg_inc;

RAPT_DEVICE void sync_cta() { __syncthreads(); }
RAPT_DEVICE void end_thread() {}

RAPT_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Barrier& landed, int /*bytes*/,
                          int column, int head, int token, int outer) {
  ptx::load_box(to, map, landed, column, head, token, outer);
}

// One instruction for two floats.
RAPT_DEVICE float2 add(float2 a, float2 b) { return __fadd2_rn(a, b); }
RAPT_DEVICE float2 multiply(float2 a, float2 b) { return __fmul2_rn(a, b); }
RAPT_DEVICE float2 fma(float2 a, float2 b, float2 c) { return __ffma2_rn(a, b, c); }

}  // namespace chip
}  // namespace rapt::cuda::sm100
#endif
