#include "cuda/runtime/context.hpp"

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

CUcontext current_context() {
  static auto* const get = find_in_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  if (get != nullptr) get(&context);
  return context;
}

bool is_current(int index) {
  static auto* const get = find_in_driver<decltype(cuCtxGetDevice)>("cuCtxGetDevice");
  CUdevice device = 0;
  return get != nullptr && get(&device) == CUDA_SUCCESS && device == index;
}

}  // namespace

DeviceGuard::DeviceGuard(int index) : previous_(current_context()), switched_(!is_current(index)) {
  if (switched_) check(cudaSetDevice(index), "selecting the GPU");
}

// It puts back the context, since selecting the previous device would create one there.
DeviceGuard::~DeviceGuard() {
  if (!switched_ || current_context() == previous_) return;
  static auto* const set = find_in_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  set(previous_);
}

uint64_t current_context_id() {
  static auto* const get = find_in_driver<decltype(cuCtxGetId)>("cuCtxGetId");
  unsigned long long id = 0;
  if (get != nullptr) get(nullptr, &id);
  return id;
}

int32_t multiprocessors_of_context(int index) {
  if (!is_current(index)) return 0;
  static std::array<PerContext, kMaxDevices> known;
  return known[index].get([] {
    // Drivers before CUDA 12.4 have neither this function nor partitions.
    static auto* const get =
        find_in_driver<decltype(cuCtxGetDevResource)>("cuCtxGetDevResource", 12040);
    CUdevResource resource{};
    if (get != nullptr) get(current_context(), &resource, CU_DEV_RESOURCE_TYPE_SM);
    return resource.sm.smCount;
  });
}

}  // namespace rapt::cuda
