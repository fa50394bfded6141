#include <algorithm>
#include <atomic>
#include <mutex>

#include "onnxruntime/gpu/context.hpp"
#include "onnxruntime/gpu/runtime.hpp"

namespace rapt::ort::gpu {
namespace {

constexpr int kMaxDevices = 64;
constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 16;

cudaStream_t handle_of(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle); }

template <class Unit>
struct CopyUnit {
  RAPT_ORT_HOST_DEVICE void operator()(char* to, const char* from) const {
    *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
  }
};

template <class Unit>
__global__ void __launch_bounds__(kThreads) scatter_kernel(const Scatter scatter) {
  constexpr auto kBytes = static_cast<int64_t>(sizeof(Unit));
  const int64_t row_units = scatter.row_bytes / kBytes;
  const int64_t units = scatter.rows() * row_units;
#if __CUDA_ARCH__ >= 900
  // Programmatic dependent launch: the next kernel may start up, and the last one must have ended.
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  for (int64_t unit = int64_t{blockIdx.x} * kThreads + threadIdx.x; unit < units;
       unit += int64_t{gridDim.x} * kThreads)
    scatter.move(unit / row_units, unit % row_units * kBytes, kBytes, CopyUnit<Unit>{});
}

// Whether the kernel's code for this device can wait for its predecessor, and so may start early.
bool can_start_early(int device) {
  static std::atomic<int> ptx_versions[kMaxDevices];
  if (ptx_versions[device] == 0) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, scatter_kernel<char>), "loading a kernel");
    ptx_versions[device] = attributes.ptxVersion;
  }
  return ptx_versions[device] >= 90;
}

template <class Unit>
void launch_scatter(const Stream& stream, const Scatter& scatter) {
  const int64_t units = scatter.rows() * scatter.row_bytes / static_cast<int64_t>(sizeof(Unit));
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(std::min((units + kThreads - 1) / kThreads, kMaxBlocks));
  config.blockDim = kThreads;
  config.stream = handle_of(stream);
  config.attrs = &early_start;
  config.numAttrs = can_start_early(stream.device) ? 1 : 0;
  check_cuda(cudaLaunchKernelEx(&config, scatter_kernel<Unit>, scatter), "launching a kernel");
}

}  // namespace

int count() {
  int devices = 0;
  check_cuda(cudaGetDeviceCount(&devices), "looking for GPUs");
  return std::min(devices, kMaxDevices);
}

Stream stream_of(int device) {
  static std::mutex mutex;
  static cudaStream_t streams[kMaxDevices];
  const std::lock_guard lock(mutex);
  if (streams[device] == nullptr) {
    const DeviceGuard guard(device);
    // A blocking stream, so that it comes after what a caller has queued on the default one.
    check_cuda(cudaStreamCreate(&streams[device]), "creating a stream");
  }
  return {device, streams[device]};
}

void synchronize(const Stream& stream) {
  const DeviceGuard guard(stream.device);
  check_cuda(cudaStreamSynchronize(handle_of(stream)), "waiting for the stream");
}

void* allocate(int device, size_t bytes) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check_cuda(status, "allocating memory");
  return memory;
}

void release(int device, void* memory) noexcept {
  try {
    const DeviceGuard guard(device);
    check_cuda(cudaFree(memory), "freeing memory");
  } catch (const std::runtime_error&) {
    // The process is ending or the context is lost, and the memory goes with either.
  }
}

void copy(const Stream& stream, void* to, const void* from, size_t bytes) {
  const DeviceGuard guard(stream.device);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_of(stream)),
             "copying a tensor");
}

void scatter(const Stream& stream, const Scatter& scatter) {
  const DeviceGuard guard(stream.device);
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(scatter.cache) |
                              reinterpret_cast<uintptr_t>(scatter.update) | scatter.row_bytes;
  if (alignment % sizeof(uint4) == 0) {
    launch_scatter<uint4>(stream, scatter);
  } else {
    launch_scatter<char>(stream, scatter);
  }
}

}  // namespace rapt::ort::gpu
