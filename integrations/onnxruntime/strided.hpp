// Views of one of ONNX Runtime's tensors that take some of it, or its axes in another order.
#pragma once

#include <array>

#include "onnxruntime/tensor.hpp"

namespace rapt::ort {

// The caller sees to it that axes and indices exist.
class Strided {
 public:
  Strided() = default;  // absent, with extents of 1
  Strided(const Tensor& tensor, rapt_device device);

  [[nodiscard]] bool present() const { return tensor_.dtype != RAPT_ABSENT; }
  int64_t operator[](size_t axis) const { return shape_[axis]; }
  // It points into this view.
  [[nodiscard]] rapt_tensor descriptor() const;

  [[nodiscard]] Strided transposed(std::span<const int64_t> axes) const;
  [[nodiscard]] Strided narrow(size_t axis, int64_t first, int64_t count) const;
  // Leaves out the axis.
  [[nodiscard]] Strided select(size_t axis, int64_t index) const;
  // Adds axes of one element in front.
  [[nodiscard]] Strided with_rank(int32_t rank) const;
  // Broadcasts each axis of one element.
  [[nodiscard]] Strided expanded(const std::array<int64_t, 4>& extents) const;

 private:
  static constexpr size_t kMostAxes = 5;

  rapt_tensor tensor_{};
  int64_t element_bytes_ = 0;
  std::array<int64_t, kMostAxes> shape_{1, 1, 1, 1, 1};
  std::array<int64_t, kMostAxes> strides_{};
};

}  // namespace rapt::ort
