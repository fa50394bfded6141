// Choosing the threads of a CPU call: within the framework's limit, and from its pool.
#pragma once

#include "kind.hpp"

namespace rapt::python {

// rapt's own setting, which a framework's limit does not override. 0 restores the default.
void set_num_threads(int32_t count);

// Limits `context` to the framework's thread count, and lends it the framework's OpenMP team if
// that has the right size. The team spins after each operator, on the cores that a second pool
// needs.
void follow_host_threads(rapt_context& context, const Kind& kind);

}  // namespace rapt::python
