// Errors and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "cuda/runtime/context.hpp"

namespace rapt::cuda {

inline constexpr int kMaxDevices = 64;
inline constexpr int kMostClusterBits = 2;  // larger clusters are spread unevenly over the GPU

// Throws core::Error, which says that `action` failed and why.
void check(cudaError_t status, const char* action);

// Always one-dimensional, as the hidden zeros of ptx/hints.cuh assume.
struct Grid {
  int64_t ctas = 1;
  int threads = 0;
  int shared_bytes = 0;  // the same in every launch of one kernel
  int cluster_bits = 0;  // 2^this CTAs form a cluster
};

// What is known of one kernel on each device, in the context that last ran it there.
using KernelState = std::array<PerContext, kMaxDevices>;

template <auto Kernel>
inline KernelState kernel_state;

void launch_kernel(const void* kernel, KernelState& state, const Grid& grid, const void* argument,
                   const core::Launch& launch);

// Launches a kernel of one argument in the current context. It may start before the stream's last
// kernel has ended, so it must call ptx::pdl_trigger_and_wait() before it touches global memory.
template <auto Kernel, class Argument>
void launch_kernel(const Grid& grid, const Argument& argument, const core::Launch& launch) {
  void (*typed)(Argument) = Kernel;
  launch_kernel(reinterpret_cast<const void*>(typed), kernel_state<Kernel>, grid, &argument,
                launch);
}

int count_resident_clusters(const void* kernel, KernelState& state, const Grid& grid,
                            const core::Device& device);

// How many of the grid's clusters can run at once. That differs from card to card, and from
// partition to partition.
template <auto Kernel>
int resident_clusters(const Grid& grid, const core::Device& device) {
  static std::array<KernelState, kMostClusterBits> known;
  const DeviceGuard guard(device.index);
  return known[grid.cluster_bits - 1][device.index].get([&] {
    return count_resident_clusters(reinterpret_cast<const void*>(Kernel), kernel_state<Kernel>,
                                   grid, device);
  });
}

}  // namespace rapt::cuda
