// Attention for head sizes up to 576 on Hopper's wgmma. See docs/kernels/sm90_latent.md.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/latent/mainloop.cuh"
#include "cuda/sm90/latent/producer.cuh"

namespace rapt::cuda::sm90::latent {

template <class Group, class C>
RAPT_DEVICE void consume(const Arguments& arguments, SharedStorage<C>& shared, int warp) {
  ptx::setmaxnreg_inc<Group::kRegisters>();
  TwoLevelAccumulator<Group::kAccumulators> outer;
  Group group(arguments, shared, outer, warp);
  shared.for_each_work_tile([&](const core::WorkTile& work) { group.attend(work); });
}

template <class C>
__global__ __launch_bounds__(kThreads,
                             1) void sm90_latent(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(memory);
  static_assert(sizeof(shared) <= 227 * 1024);
  const int warp = warp_id();
  shared.init(arguments);
  if (threadIdx.x == 64 && arguments.box_keys > 0)
    ptx::prefetch_map(arguments.k), ptx::prefetch_map(arguments.v);
  ptx::pdl_trigger();
  ptx::fetch_argument(arguments.job);
  __syncthreads();
  ptx::cluster_sync();
  ptx::pdl_wait();
  if (warp < 4) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp < kLoaderWarps) {
      Loader<C> loader(arguments, shared, warp);
      shared.for_each_work_tile([&](const core::WorkTile& work) { loader.load(work); });
    } else {
      schedule_work(arguments, shared);
    }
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
