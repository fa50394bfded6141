#include "onnxruntime/strided.hpp"

#include <algorithm>

namespace rapt::ort {

Strided::Strided(const Tensor& tensor, rapt_device device)
    : tensor_(tensor.for_rapt(device)),
      element_bytes_(static_cast<int64_t>(element_bytes(tensor.type))) {
  if (tensor.shape.size() > kMostAxes)
    throw Error(ORT_INVALID_ARGUMENT,
                "attention takes no tensor of shape " + tensor.describe_shape());
  int64_t stride = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0; stride *= shape_[axis]) {
    shape_[axis] = tensor.shape[axis];
    strides_[axis] = stride;
  }
}

rapt_tensor Strided::descriptor() const {
  rapt_tensor descriptor = tensor_;
  descriptor.shape = shape_.data();
  descriptor.strides = strides_.data();
  return descriptor;
}

Strided Strided::transposed(std::span<const int64_t> axes) const {
  Strided view = *this;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    view.shape_[axis] = shape_[axes[axis]];
    view.strides_[axis] = strides_[axes[axis]];
  }
  return view;
}

Strided Strided::narrow(size_t axis, int64_t first, int64_t count) const {
  Strided view = *this;
  if (tensor_.data != nullptr)
    view.tensor_.data = static_cast<char*>(tensor_.data) + first * strides_[axis] * element_bytes_;
  view.shape_[axis] = count;
  return view;
}

Strided Strided::select(size_t axis, int64_t index) const {
  Strided view = narrow(axis, index, 1);
  for (auto* values : {&view.shape_, &view.strides_})
    std::rotate(values->begin() + axis, values->begin() + axis + 1, values->end());
  --view.tensor_.ndim;
  return view;
}

Strided Strided::with_rank(int32_t rank) const {
  Strided view = *this;
  for (; present() && view.tensor_.ndim < rank; ++view.tensor_.ndim) {
    for (auto* values : {&view.shape_, &view.strides_})
      std::rotate(values->begin(), values->end() - 1, values->end());
  }
  return view;
}

Strided Strided::expanded(const std::array<int64_t, 4>& extents) const {
  Strided view = *this;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (shape_[axis] != 1) continue;
    view.shape_[axis] = extents[axis];
    view.strides_[axis] = 0;
  }
  return view;
}

}  // namespace rapt::ort
