// Arguments that are not tensors. Each function names the argument if it has the wrong type.
#pragma once

#include "errors.hpp"

namespace rapt::python {

bool read_flag(const char* name, nb::handle value);
double read_real(const char* name, nb::handle value);
// Saturates at the ends of int64.
int64_t read_integer(const char* name, nb::handle value);
// The result lives as long as `value`.
const char* read_text(const char* name, nb::handle value);
rapt_layout read_layout(nb::handle value);
const char* layout_name(rapt_layout layout);

}  // namespace rapt::python
