// Sending the calls of a built-in function elsewhere, under whatever name its callers hold it.
#pragma once

struct _object;  // NOLINT(bugprone-reserved-identifier): PyObject, whose header comes in two forms

namespace rapt::python {

// From now on `builtin(...)` calls `target`, or itself again if that is None. `builtin.__call__`
// always runs the built-in. One function at a time can be redirected. False, with an exception
// set, if this one cannot be.
bool redirect(_object* builtin, _object* target);

}  // namespace rapt::python
