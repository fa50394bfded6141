// A device's stream, as ONNX Runtime sees it.
#include "onnxruntime/gpu/device.hpp"
#include "onnxruntime/gpu/runtime.hpp"

namespace rapt::ort::gpu {
namespace {

// The stream itself orders its own work. Anyone else waits for all that it holds.
struct Notification : OrtSyncNotificationImpl {
  explicit Notification(const Stream& of) : OrtSyncNotificationImpl{}, stream(of) {
    ort_version_supported = kApiVersion;
    Release = [](OrtSyncNotificationImpl* self) noexcept {
      delete static_cast<Notification*>(self);
    };
    Activate = [](OrtSyncNotificationImpl*) noexcept -> OrtStatus* { return nullptr; };
    WaitOnHost = [](OrtSyncNotificationImpl* self) noexcept {
      return status_of([&] { synchronize(static_cast<Notification*>(self)->stream); });
    };
    WaitOnDevice = [](OrtSyncNotificationImpl* self, OrtSyncStream* consumer) noexcept {
      const void* own = static_cast<Notification*>(self)->stream.handle;
      const bool ordered = consumer != nullptr && api().SyncStream_GetHandle(consumer) == own;
      return ordered ? nullptr : self->WaitOnHost(self);
    };
  }

  Stream stream;
};

struct SyncStream : OrtSyncStreamImpl {
  explicit SyncStream(const Stream& of) : OrtSyncStreamImpl{}, stream(of) {
    ort_version_supported = kApiVersion;
    Release = [](OrtSyncStreamImpl* self) noexcept { delete static_cast<SyncStream*>(self); };
    GetHandle = [](OrtSyncStreamImpl* self) noexcept {
      return static_cast<SyncStream*>(self)->stream.handle;
    };
    CreateNotification = [](OrtSyncStreamImpl* self, OrtSyncNotificationImpl** made) noexcept {
      return status_of([&] {
        *made = std::make_unique<Notification>(static_cast<SyncStream*>(self)->stream).release();
      });
    };
    Flush = [](OrtSyncStreamImpl* self) noexcept {
      return status_of([&] { synchronize(static_cast<SyncStream*>(self)->stream); });
    };
    OnSessionRunEnd = [](OrtSyncStreamImpl*) noexcept -> OrtStatus* { return nullptr; };
  }

  Stream stream;
};

}  // namespace

OrtSyncStreamImpl* make_stream(const OrtMemoryDevice* device) {
  return new SyncStream(stream_of(static_cast<int>(ep_api().MemoryDevice_GetDeviceId(device))));
}

}  // namespace rapt::ort::gpu
