// Prefill on Hopper's wgmma and TMA: a persistent, warp-specialised kernel. See
// docs/kernels/sm90_prefill.md.
#pragma once

#include "cuda/sm90/prefill/converter.cuh"
#include "cuda/sm90/prefill/fp8_mainloop.cuh"
#include "cuda/sm90/prefill/producer.cuh"

namespace rapt::cuda::sm90 {

template <class Config>
__global__ __launch_bounds__(Config::kTraits.threads(),
                             1) void sm90_prefill(const __grid_constant__ Arguments arguments) {
  constexpr KernelTraits Traits = Config::kTraits;
  constexpr core::Element E = Config::kElement;
  constexpr bool HasModifiers = Config::kHasModifiers;
  extern __shared__ __align__(1024) char dynamic_memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Traits>*>(dynamic_memory);
  static_assert(sizeof(shared) <= 227 * 1024, "all that Hopper gives a CTA");
  const int warp = warp_id();
  // The launch for marked heads ends at once if there are none.
  if constexpr (Traits.path == InputPath::dequantized) {
    if (arguments.key_scales != nullptr && !is_any_head_marked(arguments)) return;
  }
  ptx::pdl_trigger();
  if (shared.plans(arguments) && arguments.follows_decodes && has_only_decodes(arguments)) return;
  if (threadIdx.x == 0) shared.init(arguments);
  shared.clear_spare_queries(arguments.job.tiling);
  if (threadIdx.x == 32) {
    ptx::prefetch_map(arguments.q);
    ptx::prefetch_map(arguments.k);
    ptx::prefetch_map(arguments.v);
    if (Traits.stages_out && arguments.stages_out) ptx::prefetch_map(arguments.out);
  }
  ptx::fetch_argument(arguments.job);
  __syncthreads();
  // The tile scheduler first finds its work tile, and consumers may first plan.
  const bool is_consumer = warp >= 4 && warp < 4 + 4 * Traits.consumers;
  if (warp != 0 && !is_consumer) ptx::pdl_wait();

  // Warp specialisation: a producer warpgroup, then the consumers, then any converters.
  if (warp < 4) {
    ptx::setmaxnreg_dec<Traits.producer_registers>();
    if constexpr (!HasModifiers && !Traits.only_hides)
      produce<Hiding::band>(arguments, shared, warp);
    else if (arguments.job.lists_tiles || arguments.job.problem.ranges)
      produce<Hiding::lists_or_ranges>(arguments, shared, warp);
    else
      produce<Hiding::mask>(arguments, shared, warp);
  } else if (Traits.converts() && warp >= 4 + 4 * Traits.consumers) {
    if constexpr (Traits.converts()) {
      ptx::setmaxnreg_dec<Traits.converter_registers>();
      if (shared.plans(arguments)) shared.planned.wait(0);  // its scratch is in their tiles
      convert<E>(arguments, shared, warp / 4 - 1 - Traits.consumers);
    }
  } else {
    ptx::setmaxnreg_inc<Traits.consumer_registers()>();
    if (shared.plans(arguments) && warp < 4 + PlanScratch::kWarps) plan_batch(arguments, shared);
    hint::reconverge();
    ptx::pdl_wait();
    TwoLevelAccumulator<Traits.v_dim / 2> outer_accum;
    Consumer<E, HasModifiers, Traits>(arguments, shared, outer_accum, warp_id() - 4).run();
  }
}

}  // namespace rapt::cuda::sm90
