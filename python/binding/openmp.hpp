// Running CPU work on the OpenMP threads that a framework has already started.
#pragma once

#include "rapt/rapt.h"

namespace rapt::python {

// OpenMP's threads spin for a while after each operator, and would hold the cores that rapt's own
// need. Leaves `context` alone if there is no such runtime, or it has another count or is unsafe.
// So too while its threads sleep: a team waits for the last to wake, and rapt's pool for none.
void lend_openmp_threads(rapt_context& context);

}  // namespace rapt::python
