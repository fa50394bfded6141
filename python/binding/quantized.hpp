// Arguments that may be a rapt.Quantized.
#pragma once

#include "tensors.hpp"

namespace rapt::python {

// The tensor that holds the elements: the object itself, unless it is a Quantized.
nb::handle data_of(nb::handle object);

// Nothing, unless the object is a Quantized. Appending to one writes the scales of its blocks.
rapt_scales scales_of(Tensors& tensors, const char* name, nb::handle object,
                      const rapt_tensor& data, bool appending = false);

}  // namespace rapt::python
