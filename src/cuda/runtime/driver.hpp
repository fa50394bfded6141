// The driver's own functions, found at first use, so that the library loads where there is none.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace rapt::cuda {

// Null where the driver lacks it.
template <class Function>
Function* find_in_driver(const char* name, unsigned version = 12000) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, nullptr) !=
      cudaSuccess)
    cudaGetLastError();
  return reinterpret_cast<Function*>(function);
}

}  // namespace rapt::cuda
