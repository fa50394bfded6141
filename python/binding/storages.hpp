// The storages that PyTorch's tensors lie in, which can be shrunk or replaced under a tensor.
#pragma once

#include "query.hpp"

namespace rapt::python {

// A rapt._core.frameworks.Storages. It asks through PyTorch's stable C ABI, at a tenth of the cost
// of the same questions in Python. A tensor must be one that DLPack has described.
class Storages {
 public:
  explicit Storages(nb::handle given);

  [[nodiscard]] nb::object of(nb::handle tensor) const { return of_(tensor); }
  [[nodiscard]] uintptr_t address(nb::handle storage) const { return as_size(address_(storage)); }

  // Each of these is 0 if PyTorch cannot say.
  [[nodiscard]] void* data(nb::handle tensor) const { return ask(data_, tensor); }
  [[nodiscard]] size_t offset(nb::handle tensor) const { return ask(offset_, tensor); }  // elements
  [[nodiscard]] size_t bytes(nb::handle tensor) const { return ask(bytes_, tensor); }    // of all

 private:
  template <class Value>
  using Getter = int32_t (*)(void* handle, Value* result);

  template <class Value>
  Value ask(Getter<Value> getter, nb::handle tensor) const {
    Value value{};
    getter(reinterpret_cast<char*>(tensor.ptr()) + handle_offset_, &value);
    return value;
  }

  Query of_;
  Query address_;
  size_t handle_offset_;
  Getter<void*> data_;
  Getter<int64_t> offset_;
  Getter<int64_t> bytes_;
};

}  // namespace rapt::python
