// Latent, sparse and wide-head attention on Hopper's wgmma. See docs/kernels/sm90_latent.md.
#pragma once

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/scheduler/stream_k_scheduler.cuh"
#include "cuda/sm90/latent/loader.cuh"
#include "cuda/sm90/latent/scheduler.cuh"
#include "cuda/sm90/latent/score_group.cuh"
#include "cuda/sm90/latent/value_group.cuh"

namespace rapt::cuda::sm90::latent {

template <class Group, class C>
RAPT_DEVICE void consume(const Arguments& arguments, SharedStorage<C>& shared, int warp) {
  ptx::setmaxnreg_inc<Group::kRegisters>();
  TwoLevelAccumulator<Group::kAccumulators> outer;
  Group group(arguments, shared, outer, warp);
  shared.for_each_work_tile([&](const core::WorkTile& work) { group.attend(work); });
}

// By the whole CTA. Returns whether its cluster has a stretch of the line.
RAPT_DEVICE bool start_own_schedule(const Arguments& arguments) {
  const core::Problem& problem = arguments.job.problem;
  if (arguments.fixup_list != nullptr && arguments.rank() == 0 && threadIdx.x < kFixupWords)
    reinterpret_cast<uint32_t*>(arguments.fixup_list + 2 * arguments.cluster())[threadIdx.x] = 0;
  if (problem.fills_unowned_rows()) [[unlikely]]
    fill_unowned_rows<kThreads>(problem, blockIdx.x, gridDim.x);
  return __syncthreads_or(start_stream_k<kThreads>(
      in_shared_memory<Cursor>(), problem.batch, tiling_with<kBoxSize, true>(arguments.job),
      arguments.groups, arguments.cluster(), [&](auto count) { count(problem); }));
}

template <class C>
__global__ __launch_bounds__(kThreads,
                             1) void sm90_latent(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(memory);
  static_assert(sizeof(shared) <= 226 * 1024, "static variables take the other KB");
  const int warp = warp_id();
  shared.init(arguments);
  if (threadIdx.x == 64 && arguments.box_keys > 0)
    ptx::prefetch_map(arguments.maps[0]), ptx::prefetch_map(arguments.maps[1]);
  ptx::pdl_trigger();
  ptx::fetch_argument(arguments);
  __syncthreads();
  ptx::cluster_sync();
  ptx::pdl_wait();
  const bool has_stretch = arguments.schedules_itself() && start_own_schedule(arguments);
  if (warp < 4) {
    ptx::setmaxnreg_dec<C::kProducerRegisters>();
    if (warp < kLoaderWarps)
      Loader<C>(arguments, shared, warp).run();
    else
      Scheduler<C>(arguments, shared).run(has_stretch);
  } else if (warp < 8) {
    consume<ScoreGroup<C>>(arguments, shared, warp - 4);
  } else {
    consume<ValueGroup<C>>(arguments, shared, warp - 8);
  }
  // A CTA must outlive its partner's arrivals on its barriers.
  __syncwarp();
  ptx::cluster_arrive();
  ptx::cluster_wait();
}

}  // namespace rapt::cuda::sm90::latent
