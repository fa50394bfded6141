// CUDA's errors, and the context that the plugin's own GPU work runs in.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace rapt::ort::gpu {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not meet it again
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

// Selects a device for a scope, by the rule that librapt follows. The caller's current context
// stays if it is on that device, since it may be a green context with its own share of the GPU.
// Otherwise the device's primary context is used.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    CUdevice current = 0;
    driver().get_current(&previous_);
    switched_ = driver().get_device(&current) != CUDA_SUCCESS || current != device;
    if (switched_) check_cuda(cudaSetDevice(device), "selecting the GPU");
  }
  // It puts back the context, since selecting the previous device would create one there.
  ~DeviceGuard() {
    if (switched_) driver().set_current(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  template <class Function>
  static Function* find(const char* name) {
    constexpr unsigned kCuda12 = 12000;
    void* function = nullptr;
    check_cuda(
        cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableDefault, nullptr),
        "loading the CUDA driver");
    return reinterpret_cast<Function*>(function);
  }

  // Found at first use, so that the plugin loads where there is no driver.
  struct Driver {
    decltype(cuCtxGetCurrent)* get_current = find<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    decltype(cuCtxSetCurrent)* set_current = find<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    decltype(cuCtxGetDevice)* get_device = find<decltype(cuCtxGetDevice)>("cuCtxGetDevice");
  };

  static const Driver& driver() {
    static const Driver functions;
    return functions;
  }

  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace rapt::ort::gpu
