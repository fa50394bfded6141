// The functions of rapt._native. python/rapt gives them their defaults and their documentation.
#pragma once

#include <bit>

#include "tensors.hpp"

namespace rapt::python {

void define_attention(nb::module_& module);
void define_observer(nb::module_& module);
void define_onnx(nb::module_& module);
void define_quantization(nb::module_& module);
void define_serving(nb::module_& module);

// A tuple as a struct that holds only handles: the cheapest way to pass many arguments.
template <class Handles>
Handles unpack(const nb::tuple& values) {
  std::array<nb::handle, sizeof(Handles) / sizeof(nb::handle)> handles;
  if (values.size() != handles.size()) raise(PyExc_TypeError, "wrong number of arguments");
  for (size_t index = 0; index < handles.size(); ++index) handles[index] = values[index];
  return std::bit_cast<Handles>(handles);
}

// The LSE that goes with an output, or nothing where the output does not fit the layout.
inline rapt_tensor describe_lse(Tensors& tensors, const rapt_tensor& out, rapt_layout layout,
                                rapt_dtype dtype) {
  if (out.ndim != (layout == RAPT_THD ? 3 : 4)) return {};
  const int64_t* shape = out.shape;
  if (layout == RAPT_THD) return tensors.describe(std::array{shape[1], shape[0]}, dtype);
  if (layout == RAPT_BSHD) return tensors.describe(std::array{shape[0], shape[2], shape[1]}, dtype);
  return tensors.describe({shape, 3}, dtype);
}

inline bool is_float(rapt_dtype dtype) {
  return dtype == RAPT_FLOAT64 || dtype == RAPT_FLOAT32 || dtype == RAPT_FLOAT16 ||
         dtype == RAPT_BFLOAT16;
}

}  // namespace rapt::python
