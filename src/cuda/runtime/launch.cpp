#include "cuda/runtime/launch.hpp"

#include <array>

#include "cuda/backend.hpp"

namespace rapt::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not meet it again
  throw core::Error(
      status == cudaErrorMemoryAllocation ? core::Fault::out_of_memory : core::Fault::device,
      std::string(action) + " failed: " + cudaGetErrorString(status));
}

namespace {

// Returns whether the kernel may start early: code compiled for an older chip has no instruction to
// wait with.
bool set_up(const void* kernel, KernelState& state, const Grid& grid, const core::Device& device) {
  return state[device.index].get([&] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    // Within the 48 KB that need no asking, a kernel's launches may differ in size.
    if (grid.shared_bytes > attributes.maxDynamicSharedSizeBytes)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 grid.shared_bytes),
            "reserving shared memory");
    return attributes.ptxVersion >= 90;
  }) != 0;
}

class LaunchConfig {
 public:
  explicit LaunchConfig(const Grid& grid) {
    config.gridDim = dim3(static_cast<unsigned>(grid.ctas));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.attrs = attributes_.data();
    if (grid.cluster_bits == 0) return;
    add(cudaLaunchAttributeClusterDimension).clusterDim = {1U << grid.cluster_bits, 1, 1};
    // Otherwise the first clusters crowd into a few parts of the GPU, and share their bandwidth.
    add(cudaLaunchAttributeClusterSchedulingPolicyPreference).clusterSchedulingPolicyPreference =
        cudaClusterSchedulingPolicyLoadBalancing;
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config.numAttrs].id = id;
    return attributes_[config.numAttrs++].val;
  }

  cudaLaunchConfig_t config{};

 private:
  std::array<cudaLaunchAttribute, 3> attributes_{};
};

}  // namespace

void launch_kernel(const void* kernel, KernelState& state, const Grid& grid, const void* argument,
                   const core::Launch& launch) {
  LaunchConfig settings(grid);
  settings.config.stream = static_cast<cudaStream_t>(launch.stream);
  if (set_up(kernel, state, grid, launch.device))
    settings.add(cudaLaunchAttributeProgrammaticStreamSerialization)
        .programmaticStreamSerializationAllowed = 1;
  if (settings.config.gridDim.y != 1 || settings.config.gridDim.z != 1)
    throw core::Error(core::Fault::device,
                      "the kernels' compiler hints need a one-dimensional grid");
  std::array<void*, 1> arguments{const_cast<void*>(argument)};
  check(cudaLaunchKernelExC(&settings.config, kernel, arguments.data()), "launching a kernel");
}

// Where a partitioned GPU or its driver refuses such clusters, there are none.
int count_resident_clusters(const void* kernel, KernelState& state, const Grid& grid,
                            const core::Device& device) {
  set_up(kernel, state, grid, device);
  LaunchConfig settings(grid);
  settings.config.gridDim = dim3(1U << grid.cluster_bits);
  int count = 0;
  if (cudaOccupancyMaxActiveClusters(&count, kernel, &settings.config) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

void copy_to_host(void* to, const void* from, size_t bytes, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "reading GPU memory");
  check(cudaStreamSynchronize(stream), "waiting for the stream");
}

}  // namespace rapt::cuda
