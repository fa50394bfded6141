#include "onnxruntime/tensor.hpp"

#include <functional>
#include <numeric>

namespace rapt::ort {
namespace {

rapt_dtype rapt_type(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return RAPT_FLOAT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16: return RAPT_BFLOAT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return RAPT_FLOAT32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return RAPT_FLOAT64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN: return RAPT_FLOAT8_E4M3;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL: return RAPT_BOOL;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8: return RAPT_INT8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16: return RAPT_INT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return RAPT_INT32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return RAPT_INT64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: return RAPT_UINT8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16: return RAPT_UINT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32: return RAPT_UINT32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64: return RAPT_UINT64;
    default: return RAPT_ABSENT;
  }
}

}  // namespace

size_t element_bytes(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ: return 1;
    default: return (rapt_type(type) & 0xff) / 8;
  }
}

Tensor Tensor::of(const OrtValue* value) {
  if (value == nullptr) return {};
  Tensor tensor;
  const int64_t* extents = nullptr;
  size_t rank = 0;
  check(api().GetTensorElementTypeAndShapeDataReference(value, &tensor.type, &extents, &rank));
  tensor.shape = {extents, rank};
  tensor.data = const_cast<void*>(get<const void*>(api().GetTensorData, value));
  return tensor;
}

int64_t Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

size_t Tensor::bytes() const { return elements() * element_bytes(type); }

std::string Tensor::describe_shape() const {
  std::string text = "(";
  for (const int64_t extent : shape)
    text.append(text.size() > 1 ? ", " : "") += std::to_string(extent);
  return text + ")";
}

rapt_tensor Tensor::for_rapt(rapt_device device) const {
  if (!present()) return {};
  if (rapt_type(type) == RAPT_ABSENT)
    throw Error(ORT_INVALID_ARGUMENT,
                "attention takes no tensor of ONNX element type " + std::to_string(type));
  return {data, rapt_type(type), static_cast<int32_t>(shape.size()), shape.data(), nullptr, device};
}

}  // namespace rapt::ort
