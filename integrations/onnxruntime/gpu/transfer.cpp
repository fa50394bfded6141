// Copies to, from and on a GPU: for a session's inputs and outputs, and as nodes of its graph.
#include "onnxruntime/gpu/device.hpp"
#include "onnxruntime/gpu/runtime.hpp"
#include "onnxruntime/operators.hpp"

namespace rapt::ort {
namespace gpu {
namespace {

bool is_host(const OrtMemoryDevice* device) {
  return ep_api().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

bool is_cuda(const OrtMemoryDevice* device) {
  return ep_api().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         ep_api().MemoryDevice_GetVendorId(device) == kNvidia;
}

// CUDA has read pageable memory by the time a copy from it is queued, so only the host waits.
void copy_bytes(const Stream& stream, const OrtValue* to, const OrtValue* from, bool wait) {
  const auto bytes = get<size_t>(api().GetTensorSizeInBytes, from);
  void* target = Tensor::of(to).data;
  const void* source = Tensor::of(from).data;
  if (bytes > 0 && target != source) copy(stream, target, source, bytes);
  if (wait || is_host(ep_api().Value_GetMemoryDevice(to))) synchronize(stream);
}

void transfer(const OrtValue* to, const OrtValue* from, OrtSyncStream* given) {
  const OrtMemoryDevice* source = ep_api().Value_GetMemoryDevice(from);
  const OrtMemoryDevice* side = is_cuda(source) ? source : ep_api().Value_GetMemoryDevice(to);
  Stream stream = stream_of(static_cast<int>(ep_api().MemoryDevice_GetDeviceId(side)));
  if (given != nullptr) stream.handle = api().SyncStream_GetHandle(given);
  copy_bytes(stream, to, from, given == nullptr);
}

struct Transfer : OrtDataTransferImpl {
  Transfer() : OrtDataTransferImpl{} {
    ort_version_supported = kApiVersion;
    Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<Transfer*>(self); };
    CanCopy = [](const OrtDataTransferImpl*, const OrtMemoryDevice* from,
                 const OrtMemoryDevice* to) noexcept {
      return is_cuda(from) ? is_cuda(to) || is_host(to) : is_host(from) && is_cuda(to);
    };
    CopyTensors = [](OrtDataTransferImpl*, const OrtValue** from, OrtValue** to,
                     OrtSyncStream** streams, size_t count) noexcept {
      return status_of([&] {
        for (size_t i = 0; i < count; ++i)
          transfer(to[i], from[i], streams == nullptr ? nullptr : streams[i]);
      });
    };
  }
};

class CopyNode final : public Kernel {
 public:
  using Kernel::Kernel;

  void compute(const Run& run) const override {
    const auto* from = get<const OrtValue*>(api().KernelContext_GetInput, run.context(), 0);
    const std::span<const int64_t> shape = Tensor::of(from).shape;
    const auto* to =
        get<OrtValue*>(api().KernelContext_GetOutput, run.context(), 0, shape.data(), shape.size());
    copy_bytes({device().index, run.stream()}, to, from, false);
  }
};

}  // namespace

OrtDataTransferImpl* make_transfer() { return new Transfer; }

}  // namespace gpu

std::unique_ptr<Kernel> make_copy(const OrtKernelInfo* info) {
  return std::make_unique<gpu::CopyNode>(info);
}

}  // namespace rapt::ort
