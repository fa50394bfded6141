#include <mutex>

#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "onnxruntime/gpu/runtime.hpp"

namespace rapt::ort::gpu {
namespace {

using cuda::check;
using cuda::DeviceGuard;

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 16;

cudaStream_t handle_of(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle); }

template <class Unit>
struct CopyUnit {
  RAPT_SHARED void operator()(char* to, const char* from) const {
    *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
  }
};

template <class Unit>
__global__ void __launch_bounds__(kThreads) scatter_kernel(const Scatter scatter) {
  constexpr auto kBytes = static_cast<int64_t>(sizeof(Unit));
  const int64_t row_units = scatter.row_bytes / kBytes;
  const int64_t units = scatter.rows() * row_units;
  cuda::ptx::await_earlier_kernels();
  for (int64_t unit = int64_t{blockIdx.x} * kThreads + threadIdx.x; unit < units;
       unit += int64_t{gridDim.x} * kThreads)
    scatter.move(unit / row_units, unit % row_units * kBytes, kBytes, CopyUnit<Unit>{});
}

template <class Unit>
void launch_scatter(const Stream& stream, const Scatter& scatter) {
  const int64_t units = scatter.rows() * scatter.row_bytes / static_cast<int64_t>(sizeof(Unit));
  const int64_t blocks = core::lesser((units + kThreads - 1) / kThreads, kMaxBlocks);
  core::Launch launch;
  launch.device = {core::DeviceKind::cuda, stream.device};
  launch.stream = stream.handle;
  cuda::launch_kernel<scatter_kernel<Unit>>({blocks, kThreads}, scatter, launch);
}

}  // namespace

int count() {
  int devices = 0;
  check(cudaGetDeviceCount(&devices), "looking for GPUs");
  return core::lesser(devices, cuda::kMaxDevices);
}

Stream stream_of(int device) {
  static std::mutex mutex;
  static cudaStream_t streams[cuda::kMaxDevices];
  const std::lock_guard lock(mutex);
  if (streams[device] == nullptr) {
    const DeviceGuard guard(device);
    // A blocking stream, so that it comes after what a caller has queued on the default one.
    check(cudaStreamCreate(&streams[device]), "creating a stream");
  }
  return {device, streams[device]};
}

void synchronize(const Stream& stream) {
  const DeviceGuard guard(stream.device);
  check(cudaStreamSynchronize(handle_of(stream)), "waiting for the stream");
}

void* allocate(int device, size_t bytes) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "allocating memory");
  return memory;
}

void release(int device, void* memory) noexcept {
  try {
    const DeviceGuard guard(device);
    check(cudaFree(memory), "freeing memory");
  } catch (const core::Error&) {
    // The process is ending or the context is lost, and the memory goes with either.
  }
}

void copy(const Stream& stream, void* to, const void* from, size_t bytes) {
  const DeviceGuard guard(stream.device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_of(stream)), "copying a tensor");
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
