#include "cuda/runtime/context.hpp"

#include <chrono>
#include <cstdlib>
#include <thread>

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

// The CUDA runtime frees its state at exit, even under another thread's launch. So an exit handler
// that runs before the runtime's own waits for the guards in use, and later ones are refused.
std::atomic<int> guards{0};
std::atomic<std::thread::id> exiting_thread;

// A forked child inherits the count without the threads, so the wait has a limit.
void wait_for_guards() {
  using namespace std::chrono_literals;
  exiting_thread = std::this_thread::get_id();
  const auto limit = std::chrono::steady_clock::now() + 1s;
  while (guards > 0 && std::chrono::steady_clock::now() < limit) std::this_thread::sleep_for(1ms);
}

CUcontext enter_guard() {
  ++guards;
  const std::thread::id exiting = exiting_thread;
  if (exiting == std::thread::id{} || exiting == std::this_thread::get_id())
    return current_context();
  --guards;
  throw core::Error(core::Fault::device, "the process is exiting");
}

// The runtime has started by the first time, so its handlers are older than this one.
void leave_guard() {
  static std::atomic_flag has_handler;
  if (!has_handler.test() && !has_handler.test_and_set()) std::atexit(wait_for_guards);
  --guards;
}

}  // namespace

DeviceGuard::DeviceGuard(int index) : previous_(enter_guard()), switched_(!is_current(index)) {
  const cudaError_t status = switched_ ? cudaSetDevice(index) : cudaSuccess;
  if (status != cudaSuccess) leave_guard();
  check(status, "selecting the GPU");
}

// It puts back the context, since selecting the previous device would create one there.
DeviceGuard::~DeviceGuard() {
  if (switched_ && current_context() != previous_) {
    static auto* const set = find_in_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    set(previous_);
  }
  leave_guard();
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
