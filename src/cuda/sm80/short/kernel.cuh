// Attention over short sequences, in one launch. See docs/kernels/short.md.
#pragma once

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/sm80/short/mainloop.cuh"

namespace rapt::cuda::shorts {

#ifdef __CUDA_ARCH__
template <class M>
inline constexpr int kRegisters = M::registers(__CUDA_ARCH__ / 10);
#else
template <class M>
inline constexpr int kRegisters = M::registers(90);  // the host's pass needs some number
#endif

template <class M>
__global__ __maxnreg__(kRegisters<M>) void short_attention(
    const __grid_constant__ Arguments arguments) {
  using Scheduler = Scheduler<typename M::Config>;
  extern __shared__ __align__(1024) char tiles[];
  auto& assigned = in_shared_memory<Assignment>();
  ptx::pdl_trigger();
  ptx::pdl_wait();
  if (Scheduler::serves_long_sequences(arguments)) {
    const Survey survey = survey_batch(arguments);
    const uint32_t cta = blockIdx.x - arguments.first_long_cta;
    if (survey.may_have_gaps && cta < arguments.fill_ctas)
      fill_unowned_rows<32 * kPackedWarps>(arguments.job.problem, cta, arguments.fill_ctas);
    if (!survey.may_have_long) return;
  }
  for (bool is_first = true;; is_first = false) {
    if (warp_uniform(hint::no_hoist_thread() / 32) == 0)
      in_shared_memory<Scheduler>().next(arguments, is_first, assigned);
    __syncthreads();
    if (!warp_uniform(int{assigned.found})) return;
    attend<M>(arguments, assigned, ptx::shared_address(tiles));
    if (warp_uniform(int{assigned.last})) return;
    __syncthreads();
  }
}

}  // namespace rapt::cuda::shorts
