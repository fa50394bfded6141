// Allocating a result through a framework's native function, with no Python code on the way.
#pragma once

#include "kind.hpp"

namespace rapt::python {

// A compact tensor of the descriptor's shape, type and device. Invalid where `kind` has no
// shortcut.
nb::object allocate_by_shortcut(const Kind& kind, const rapt_tensor& descriptor);

nb::object as_tuple(const int64_t* values, int32_t count);

}  // namespace rapt::python
