#include "onnxruntime/kernel.hpp"

#include <cstring>

#include "onnxruntime/gpu/runtime.hpp"

namespace rapt::ort {

std::optional<int64_t> Attributes::integer(const char* name) const {
  int64_t value = 0;
  if (!succeeded(api().KernelInfoGetAttribute_int64(info_, name, &value))) return std::nullopt;
  return value;
}

std::optional<float> Attributes::real(const char* name) const {
  float value = 0;
  if (!succeeded(api().KernelInfoGetAttribute_float(info_, name, &value))) return std::nullopt;
  return value;
}

std::optional<std::string> Attributes::text(const char* name) const {
  size_t size = 0;
  if (!succeeded(api().KernelInfoGetAttribute_string(info_, name, nullptr, &size)))
    return std::nullopt;
  std::string value(size, '\0');
  check(api().KernelInfoGetAttribute_string(info_, name, value.data(), &size));
  value.pop_back();
  return value;
}

std::vector<int64_t> Attributes::integers(const char* name) const {
  size_t count = 0;
  if (!succeeded(api().KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count))) return {};
  std::vector<int64_t> values(count);
  if (count > 0) check(api().KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
  return values;
}

Tensor Run::input(size_t index) const {
  if (index >= get<size_t>(api().KernelContext_GetInputCount, context_)) return {};
  return Tensor::of(get<const OrtValue*>(api().KernelContext_GetInput, context_, index));
}

Tensor Run::output(size_t index, std::span<const int64_t> shape) const {
  if (index >= get<size_t>(api().KernelContext_GetOutputCount, context_)) return {};
  return Tensor::of(
      get<OrtValue*>(api().KernelContext_GetOutput, context_, index, shape.data(), shape.size()));
}

void* Run::stream() const { return get<void*>(api().KernelContext_GetGPUComputeStream, context_); }

Kernel::Kernel(const OrtKernelInfo* info)
    : allocator_(get<OrtAllocator*>(api().KernelInfoGetAllocator, info, OrtMemTypeDefault),
                 api().ReleaseAllocator) {
  const OrtMemoryInfo* memory = allocator_->Info(allocator_.get());
  OrtMemoryInfoDeviceType type{};
  api().MemoryInfoGetDeviceType(memory, &type);
  if (type == OrtMemoryInfoDeviceType_GPU)
    device_ = {RAPT_CUDA, get<int>(api().MemoryInfoGetId, memory)};
}

void Kernel::copy_unless_same(const Run& run, const Tensor& from, const Tensor& to) const {
  if (!to.present() || to.data == from.data || from.bytes() == 0) return;
  if (on_gpu()) return gpu::copy({device_.index, run.stream()}, to.data, from.data, from.bytes());
  std::memcpy(to.data, from.data, from.bytes());
}

}  // namespace rapt::ort
