// Clusters of CTAs, which can read one another's shared memory. Before sm_90 each CTA is alone.
#pragma once

#include "cuda/ptx/copy.cuh"

namespace rapt::cuda::ptx {

// With cluster_wait, a barrier for the whole cluster that orders no memory.
RAPT_DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

RAPT_DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// Afterwards each CTA sees the others' shared memory. A fence for that alone is much quicker.
RAPT_DEVICE void cluster_sync() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  cluster_arrive();
  cluster_wait();
}

// A shared variable's copy in the cluster's CTA number `rank`.
template <class T>
RAPT_DEVICE const T& in_cta(const T& own, [[maybe_unused]] uint32_t rank) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<const T*>(__cluster_map_shared_rank(&own, rank));
#else
  return own;
#endif
}

}  // namespace rapt::cuda::ptx
