// Arguments that may be a rapt.Quantized.
#pragma once

#include "tensors.hpp"

namespace rapt::python {

// The tensor that holds the elements: the object itself, unless it is a Quantized.
inline nb::handle data_of(nb::handle object) {
  return kind_of(object).is_quantized ? nb::getattr(object, "data").ptr() : object;
}

// Nothing, unless the object is a Quantized. Writing to one writes the scales of its blocks.
rapt_scales scales_of(Tensors& tensors, const char* name, nb::handle object,
                      const rapt_tensor& data, bool is_written = false);

// Raises if a Quantized's scales follow other axes than a call in `layout` would apply them to.
void check_axes(const char* name, nb::handle object, rapt_layout layout, bool paged);

// Reads an `out` that the caller gave into the fields of that name, once `args` has its layout.
template <class Args>
void read_out(Tensors& tensors, nb::handle out, Args& args) {
  args.out = tensors.write("out", data_of(out));
  args.out_scales = scales_of(tensors, "out.scale", out, args.out, true);
  check_axes("out", out, static_cast<rapt_layout>(args.layout), false);
}

// 1 for a Quantized whose "fp8" scales rapt chose, which an append must not clip to; else 0.
int32_t must_fit(nb::handle object);

}  // namespace rapt::python
