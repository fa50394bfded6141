// Prefill on SM100's tcgen05 and TMA: a persistent, warp-specialised kernel. See
// docs/kernels/sm100_prefill.md.
#pragma once

#include "cuda/sm100/prefill/epilogue.cuh"
#include "cuda/sm100/prefill/loaders.cuh"
#include "cuda/sm100/prefill/matmuls.cuh"
#include "cuda/sm100/prefill/softmax.cuh"

namespace rapt::cuda::sm100 {

template <class Config>
__global__ __launch_bounds__(kThreads,
                             1) void sm100_prefill(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char dynamic_memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(dynamic_memory);
  static_assert(sizeof(shared) <= 227 * 1024, "all that SM100 gives a CTA");
  const int warp = warp_id();
  ptx::pdl_trigger();
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32) {
    ptx::prefetch_map(arguments.q);
    ptx::prefetch_map(arguments.k);
    ptx::prefetch_map(arguments.v);
  }
  if (warp == kMatmulWarp) tcgen05::allocate(shared.tensor_memory);
  chip::sync_cta();
  ptx::pdl_wait();

  if (warp < kFirstEpilogueWarp) {
    chip::setmaxnreg_inc<kSoftmaxRegisters>();
    OuterAccumulator outer;
    RowSoftmax<Config>(arguments, shared, outer, warp / 4).run();
  } else {
    chip::setmaxnreg_dec<kOtherRegisters>();
    if (warp < kMatmulWarp)
      finish_work_tiles(arguments, shared);
    else if (warp == kMatmulWarp)
      Matmuls<Config>(arguments, shared).run();
    else if (warp == kKeyWarp)
      schedule_and_load_keys(arguments, shared);
    else if (warp == kValueWarp)
      load_values(arguments, shared);
    else
      load_queries(arguments, shared);
  }

  chip::sync_cta();
  if (warp == kMatmulWarp) {
    tcgen05::fence_after_sync();
    tcgen05::deallocate(shared.tensor_memory);
  }
  chip::end_thread();
}

}  // namespace rapt::cuda::sm100
