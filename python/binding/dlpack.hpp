// The parts of DLPack's ABI that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

namespace rapt::python::dlpack {

using Device = nanobind::dlpack::device;
using Tensor = nanobind::dlpack::dltensor;

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr uint64_t kReadOnly = 1;

enum DeviceType : uint8_t { kCpu = 1, kCuda = 2, kPinnedHost = 3, kCudaManaged = 13 };

struct ManagedTensor {
  uint32_t major;
  uint32_t minor;
  void* manager;
  void (*deleter)(ManagedTensor* self);
  uint64_t flags;
  Tensor tensor;
};

// What a tensor type's `__dlpack_c_exchange_api__` points to. Each function returns 0 on success.
struct ExchangeApi {
  using SetError = void (*)(void* context, const char* kind, const char* message);

  uint32_t major;
  uint32_t minor;
  const ExchangeApi* previous;
  int (*allocate)(Tensor* prototype, ManagedTensor** result, void* context, SetError set_error);
  int (*share)(void* object, ManagedTensor** result);
  int (*to_object)(ManagedTensor* tensor, void** object);
  int (*view)(void* object, Tensor* result);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

}  // namespace rapt::python::dlpack
