// The GPUs of this machine.
#include "cuda/runtime/devices.hpp"

#include <algorithm>
#include <array>
#include <mutex>

#include "cuda/backend.hpp"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "describing the GPU");
  return value;
}

core::Device read_device(int index) {
  core::Device device;
  device.kind = core::DeviceKind::cuda;
  device.index = index;
  device.architecture = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                        attribute(cudaDevAttrComputeCapabilityMinor, index);
  device.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index);
  device.shared_bytes_per_multiprocessor =
      attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index);
  device.l2_bytes = attribute(cudaDevAttrL2CacheSize, index);
  return device;
}

struct Census {
  int count;
  cudaError_t status;
};

Census census() {
  static const Census once = [] {
    int found = 0;
    const cudaError_t status = cudaGetDeviceCount(&found);
    cudaGetLastError();
    return Census{status == cudaSuccess ? core::lesser(found, kMaxDevices) : 0, status};
  }();
  return once;
}

// Machine code serves later chips of its generation; the PTX of the oldest target serves the rest,
// unless that target is one chip's own instruction set.
bool has_code_for(int architecture) {
  for (const int built : {RAPT_BUILT_ARCHITECTURES})
    if (built / 10 == architecture / 10 && built <= architecture) return true;
  return architecture >= RAPT_PTX_ARCHITECTURE;
}

}  // namespace

bool has_machine_code_for(int architecture) {
  const std::initializer_list<int> built{RAPT_BUILT_ARCHITECTURES};
  return std::ranges::count(built, architecture) > 0;
}

int device_count() { return census().count; }

core::Device describe_device(int index) {
  const auto [count, status] = census();
  if (index < 0 || index >= count)
    throw core::Error(
        core::Fault::device,
        "there is no CUDA device " + std::to_string(index) + ": found " + std::to_string(count) +
            (status == cudaSuccess ? "" : std::string(", since ") + cudaGetErrorString(status)));
  static std::array<core::Device, kMaxDevices> devices;
  static std::array<std::once_flag, kMaxDevices> read;
  std::call_once(read[index], [index] { devices[index] = read_device(index); });
  const int architecture = devices[index].architecture;
  if (!has_code_for(architecture))
    throw core::Error(core::Fault::unsupported,
                      "this build has no code for sm_" + std::to_string(architecture) +
                          ": rapt needs sm_80 or later, named in RAPT_CUDA_ARCHITECTURES");
  core::Device device = devices[index];
  if (const int32_t own = multiprocessors_of_context(index); own > 0) device.multiprocessors = own;
  return device;
}

}  // namespace rapt::cuda
