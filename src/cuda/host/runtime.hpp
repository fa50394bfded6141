// Errors, the current device and kernel launches.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "core/kernel.hpp"

namespace rapt::cuda {

inline constexpr int kMaxDevices = 64;
inline constexpr int kMostClusterBits = 2;  // larger clusters are spread unevenly over the GPU

// Throws core::Error, which says that `action` failed and why.
void check(cudaError_t status, const char* action);

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext previous_;
};

struct Grid {
  int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;  // the same in every launch of one kernel
  int cluster_bits = 0;  // 2^this blocks form a cluster
};

// What has been set up for one kernel, a bit for each device.
struct KernelState {
  std::atomic<uint64_t> ready{0};
  std::atomic<uint64_t> starts_early{0};
};

template <auto Kernel>
inline KernelState kernel_state;

void launch_kernel(const void* kernel, KernelState& state, const Grid& grid, const void* argument,
                   const core::Launch& launch);

// Launches a kernel of one argument on the current device. It may start before the stream's last
// kernel has ended, so it must call ptx::await_earlier_kernels() before it touches global memory.
template <auto Kernel, class Argument>
void launch_kernel(const Grid& grid, const Argument& argument, const core::Launch& launch) {
  void (*typed)(Argument) = Kernel;
  launch_kernel(reinterpret_cast<const void*>(typed), kernel_state<Kernel>, grid, &argument,
                launch);
}

int count_resident_clusters(const void* kernel, KernelState& state, const Grid& grid,
                            const core::Device& device);

// How many of the grid's clusters can run at once. That differs from card to card.
template <auto Kernel>
int resident_clusters(const Grid& grid, const core::Device& device) {
  static std::array<std::array<std::atomic<int>, kMostClusterBits>, kMaxDevices>
      known;  // the count, plus 1
  std::atomic<int>& count = known[device.index][grid.cluster_bits - 1];
  if (count == 0)
    count = 1 + count_resident_clusters(reinterpret_cast<const void*>(Kernel), kernel_state<Kernel>,
                                        grid, device);
  return count - 1;
}

}  // namespace rapt::cuda
