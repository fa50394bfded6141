// The device, stream, threads and scratch memory of one call.
#pragma once

#include <memory>

#include "api/cudnn_preference.hpp"
#include "core/kernel.hpp"
#include "rapt/rapt.h"

namespace rapt::api {

core::Device describe(rapt_device device);

// What to ask of the caller for a kernel that needs `bytes`: enough to align any address.
size_t padded_workspace(size_t bytes);

class Execution {
 public:
  Execution(const rapt_context* context, rapt_device device);

  [[nodiscard]] const core::Launch& launch() const { return launch_; }
  [[nodiscard]] bool on_cpu() const { return launch_.device.kind == core::DeviceKind::cpu; }
  [[nodiscard]] CudnnPreference cudnn() const {
    return cudnn_preference(context_.cudnn, launch_.device);
  }

  void reserve_workspace(size_t bytes);
  // Waits for the stream if the caller asked for that. `written` is some of the call's output.
  void finish(const void* written) const;

 private:
  rapt_context context_{};
  core::Launch launch_;
  std::unique_ptr<void, void (*)(void*)> heap_{nullptr, nullptr};
};

}  // namespace rapt::api
