// The device, stream, threads and scratch memory of one call.
#pragma once

#include <memory>

#include "api/validate/footprint.hpp"
#include "core/kernel.hpp"
#include "rapt/rapt.h"

namespace rapt::api {

// What to ask of the caller for a kernel that needs `bytes`: enough to align any address.
size_t padded_workspace(size_t bytes);

class Execution {
 public:
  Execution(const rapt_context* context, rapt_device device);

  [[nodiscard]] const core::Launch& launch() const { return launch_; }
  [[nodiscard]] bool on_cpu() const { return launch_.device.kind == core::DeviceKind::cpu; }

  // api::choose_kernel for this device and context. CPU kernels are chosen by the lengths' values,
  // or where those are not in memory, as if every sequence were full.
  [[nodiscard]] const core::Kernel& choose_kernel(const core::Problem& problem,
                                                  bool lengths_have_memory, const char* forced,
                                                  std::string* declined = nullptr) const;

  // The part of the caller's workspace that it takes may not overlap the call's tensors.
  void reserve_workspace(size_t bytes, const Footprint& tensors);
  // Waits for the stream if the caller asked for that. `written` is some of the call's output.
  void finish(const void* written) const;

 private:
  rapt_context context_{};
  core::Launch launch_;
  std::unique_ptr<void, void (*)(void*)> heap_{nullptr, nullptr};
};

}  // namespace rapt::api
