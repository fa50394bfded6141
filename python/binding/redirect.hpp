// Sending the calls of a built-in function elsewhere, under whatever name its callers hold it.
#pragma once

#include <cstddef>

struct _object;  // NOLINT(bugprone-reserved-identifier): PyObject, whose header comes in two forms

namespace rapt::python {

// What Python calls a function object through (PEP 590).
using Vectorcall = _object* (*)(_object*, _object* const*, size_t, _object*);
Vectorcall& vectorcall_slot(_object* function);

// From now on `builtin(...)` calls `target`, or itself again if that is None. `builtin.__call__`
// always runs the built-in. One function at a time can be redirected. False, with an exception
// set, if this one cannot be.
bool redirect(_object* builtin, _object* target);

}  // namespace rapt::python
