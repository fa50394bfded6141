// An exiting Python before 3.14 ends a daemon thread wherever it next asks for the GIL.
#pragma once

#include <cxxabi.h>
#include <unistd.h>

namespace rapt::python {

// Returns call(), which may ask for the GIL and holds no Python object. Unwinding would release the
// caller's objects without the GIL, so a thread that is ended there sleeps until the process is
// gone.
template <class Call>
auto or_sleep_through_exit(const Call& call) {
  try {
    return call();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

}  // namespace rapt::python
