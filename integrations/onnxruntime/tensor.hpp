// A view of one of ONNX Runtime's tensors.
#pragma once

#include <span>

#include "onnxruntime/api.hpp"
#include "rapt/onnx.h"

namespace rapt::ort {

struct Tensor {
  void* data = nullptr;
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::span<const int64_t> shape;

  // A null value is an input or output that the node leaves out.
  static Tensor of(const OrtValue* value);

  [[nodiscard]] bool present() const { return type != ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] size_t bytes() const;
  [[nodiscard]] std::string describe_shape() const;
  [[nodiscard]] rapt_tensor for_rapt(rapt_device device) const;
};

// 0 for strings, and for types that pack several elements into a byte.
size_t element_bytes(ONNXTensorElementDataType type);

}  // namespace rapt::ort
