#include "cuda/host/runtime.hpp"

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

DeviceGuard::DeviceGuard(int index) {
  check(cudaGetDevice(&previous_), "finding the current GPU");
  changed_ = previous_ != index;
  // Even for the same device: this gives a new thread the context that driver calls need.
  check(cudaSetDevice(index), "selecting the GPU");
}

DeviceGuard::~DeviceGuard() {
  if (changed_) cudaSetDevice(previous_);
}

namespace {

void set_up(const void* kernel, KernelState& state, int shared_bytes, uint64_t device_bit) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  // Code compiled for an older chip has no instruction to wait with.
  if (attributes.ptxVersion >= 90) state.starts_early |= device_bit;
  state.ready |= device_bit;
}

}  // namespace

void launch_kernel(const void* kernel, KernelState& state, const Grid& grid, const void* argument,
                   const core::Launch& launch) {
  const uint64_t device_bit = uint64_t{1} << launch.device.index;
  if ((state.ready & device_bit) == 0) set_up(kernel, state, grid.shared_bytes, device_bit);

  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  config.attrs = &early_start;
  config.numAttrs = (state.starts_early & device_bit) != 0 ? 1 : 0;
  std::array<void*, 1> arguments{const_cast<void*>(argument)};
  check(cudaLaunchKernelExC(&config, kernel, arguments.data()), "launching a kernel");
}

void copy_to_host(void* to, const void* from, size_t bytes, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "reading GPU memory");
  check(cudaStreamSynchronize(stream), "waiting for the stream");
}

}  // namespace rapt::cuda
