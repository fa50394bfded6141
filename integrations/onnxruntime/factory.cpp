// The library's entry as an execution provider, and the devices that it offers.
#include <algorithm>
#include <string_view>
#include <vector>

#include "onnxruntime/gpu/device.hpp"
#include "onnxruntime/gpu/runtime.hpp"
#include "onnxruntime/provider.hpp"

namespace rapt::ort {
namespace {

// Listing GPUs starts the CUDA driver, so only a registration name with this ending does it.
constexpr std::string_view kGpuEnding = ".cuda";

class Factory : public OrtEpFactory {
 public:
  explicit Factory(bool on_gpus) : OrtEpFactory{}, on_gpus_(on_gpus) {
    ort_version_supported = kApiVersion;
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "rapt"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return rapt_version(); };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                             size_t count, OrtEpDevice** devices, size_t most,
                             size_t* offered) noexcept {
      return status_of([&] {
        *offered = of(self).on_gpus_ ? of(self).offer_gpus(devices, most)
                                     : of(self).offer_cpu(hardware, count, devices);
      });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                  const OrtKeyValuePairs* const*, size_t count, const OrtSessionOptions*,
                  const OrtLogger* logger, OrtEp** provider) noexcept {
      return status_of([&] {
        *provider = std::make_unique<Provider>(of(self).chosen(hardware, count), logger).release();
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
      delete static_cast<Provider*>(provider);
    };
    CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo* memory, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return status_of([&] { *allocator = memory ? gpu::make_allocator(memory) : nullptr; });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept {
      gpu::release_allocator(allocator);
    };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) noexcept {
      return status_of([&] { *transfer = of(self).on_gpus_ ? gpu::make_transfer() : nullptr; });
    };
    IsStreamAware = [](const OrtEpFactory* self) noexcept {
      return static_cast<const Factory*>(self)->on_gpus_;
    };
    CreateSyncStreamForDevice = [](OrtEpFactory* self, const OrtMemoryDevice* device,
                                   const OrtKeyValuePairs*, OrtSyncStreamImpl** stream) noexcept {
      return status_of([&] { *stream = of(self).on_gpus_ ? gpu::make_stream(device) : nullptr; });
    };
  }

 private:
  struct Gpu {
    Owned<OrtHardwareDevice> hardware;
    Owned<OrtMemoryInfo> memory;
  };

  static Factory& of(OrtEpFactory* self) { return *static_cast<Factory*>(self); }

  OrtEpDevice* offer(const OrtHardwareDevice* hardware, const std::string& name) {
    OrtKeyValuePairs* pairs = nullptr;
    api().CreateKeyValuePairs(&pairs);
    const Owned<OrtKeyValuePairs> metadata(pairs, api().ReleaseKeyValuePairs);
    api().AddKeyValuePair(pairs, "device", name.c_str());
    return get<OrtEpDevice*>(ep_api().CreateEpDevice, this, hardware, pairs, nullptr);
  }

  size_t offer_cpu(const OrtHardwareDevice* const* hardware, size_t count, OrtEpDevice** devices) {
    for (size_t i = 0; i < count; ++i) {
      if (api().HardwareDevice_Type(hardware[i]) != OrtHardwareDeviceType_CPU) continue;
      devices[0] = offer(hardware[i], "cpu");
      return 1;
    }
    return 0;
  }

  // CUDA is asked, because ONNX Runtime's own discovery misses the GPUs of some virtual machines.
  size_t offer_gpus(OrtEpDevice** devices, size_t most) {
    const size_t count = std::min<size_t>(gpu::count(), most);
    for (uint32_t index = 0; index < count; ++index) {
      Owned<OrtHardwareDevice> hardware(
          get<OrtHardwareDevice*>(ep_api().CreateHardwareDevice, OrtHardwareDeviceType_GPU,
                                  gpu::kNvidia, index, "NVIDIA", nullptr),
          ep_api().ReleaseHardwareDevice);
      Owned<OrtMemoryInfo> memory(
          get<OrtMemoryInfo*>(api().CreateMemoryInfo_V2, "Cuda", OrtMemoryInfoDeviceType_GPU,
                              gpu::kNvidia, index, OrtDeviceMemoryType_DEFAULT, 0,
                              OrtDeviceAllocator),
          api().ReleaseMemoryInfo);
      devices[index] = offer(hardware.get(), "cuda:" + std::to_string(index));
      check(ep_api().EpDevice_AddAllocatorInfo(devices[index], memory.get()));
      gpus_.push_back({std::move(hardware), std::move(memory)});
    }
    return count;
  }

  [[nodiscard]] rapt_device chosen(const OrtHardwareDevice* const* hardware, size_t count) const {
    if (count != 1)
      throw Error(ORT_INVALID_ARGUMENT,
                  "rapt was given " + std::to_string(count) + " devices; a session needs one");
    if (!on_gpus_) return {RAPT_CPU, 0};
    return {RAPT_CUDA, static_cast<int32_t>(api().HardwareDevice_DeviceId(hardware[0]))};
  }

  bool on_gpus_;
  std::vector<Gpu> gpus_;
};

}  // namespace

extern "C" RAPT_API OrtStatus* CreateEpFactories(const char* registered_name,
                                                 const OrtApiBase* base, const OrtLogger*,
                                                 OrtEpFactory** factories, size_t, size_t* count) {
  if (OrtStatus* status = connect(*base)) return status;
  return status_of([&] {
    factories[0] = new Factory(std::string_view(registered_name).ends_with(kGpuEnding));
    *count = 1;
  });
}

extern "C" RAPT_API OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<Factory*>(factory);
  return nullptr;
}

}  // namespace rapt::ort
