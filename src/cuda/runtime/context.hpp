// The CUDA context that a call runs in. It is the caller's current one if that is on the tensors'
// device, as a green context with its share of the multiprocessors is. Otherwise it is the primary.
#pragma once

#include <cuda.h>

#include <atomic>

#include "core/kernel.hpp"

namespace rapt::cuda {

// Makes that context current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext previous_;
  bool switched_;
};

// No later context of the process gets the same number.
uint64_t current_context_id();

// Those of the current context if it is on this device, and otherwise 0.
int32_t multiprocessors_of_context(int index);

// A small number that is worked out again whenever the current context has changed.
class PerContext {
 public:
  template <class Find>
  uint16_t get(Find find) {
    const uint64_t owner = (current_context_id() + 1) << 16;
    uint64_t word = word_;
    if ((word ^ owner) >> 16 != 0) word_ = word = owner | static_cast<uint16_t>(find());
    return static_cast<uint16_t>(word);
  }

 private:
  std::atomic<uint64_t> word_{0};
};

}  // namespace rapt::cuda
