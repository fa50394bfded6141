// Errors, the current device and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "core/kernel.hpp"

namespace rapt::cuda {

inline constexpr int kMaxDevices = 64;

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
  int previous_ = 0;
  bool changed_ = false;
};

struct Grid {
  int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;  // the same in every launch of one kernel
};

// What has been set up for one kernel, a bit for each device.
struct KernelState {
  std::atomic<uint64_t> ready{0};
  std::atomic<uint64_t> starts_early{0};
};

void launch_kernel(const void* kernel, KernelState& state, const Grid& grid, const void* argument,
                   const core::Launch& launch);

// Launches a kernel of one argument on the current device. It may start before the stream's last
// kernel has ended, so it must call ptx::await_earlier_kernels() before it touches global memory.
template <auto Kernel, class Argument>
void launch_kernel(const Grid& grid, const Argument& argument, const core::Launch& launch) {
  static KernelState state;
  void (*typed)(Argument) = Kernel;
  launch_kernel(reinterpret_cast<const void*>(typed), state, grid, &argument, launch);
}

}  // namespace rapt::cuda
