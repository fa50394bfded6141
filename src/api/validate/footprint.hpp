// All the tensors of one call, and what they must be before any is touched.
#pragma once

#include "api/validate/tensor.hpp"

namespace rapt::api {

// Absent tensors are skipped.
struct Footprint {
  using List = std::span<const Tensor* const>;

  const Tensor& first;  // the call runs on its device
  List read;
  List written;

  void require_one_device() const;
  // That, and real memory, and that each of `written` shares no byte with itself or any other.
  void require_usable() const;
  void require_clear_of(const Tensor& workspace) const;

  // Empty tensors need no memory, so their other extents could keep a loop busy for years.
  [[nodiscard]] bool writes_nothing() const;
};

}  // namespace rapt::api
