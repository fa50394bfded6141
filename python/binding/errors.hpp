// Raising Python exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include "rapt/rapt.h"

namespace rapt::python {

namespace nb = nanobind;

// `format` is that of PyErr_Format.
template <class... Values>
[[noreturn]] void raise(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw nb::python_error();
}

inline void check(rapt_status status) {
  switch (status) {
    case RAPT_OK: return;
    case RAPT_ERROR_VALUE: raise(PyExc_ValueError, "%s", rapt_last_error());
    case RAPT_ERROR_TYPE: raise(PyExc_TypeError, "%s", rapt_last_error());
    case RAPT_ERROR_UNSUPPORTED: raise(PyExc_NotImplementedError, "%s", rapt_last_error());
    case RAPT_ERROR_MEMORY: raise(PyExc_MemoryError, "%s", rapt_last_error());
    default: raise(PyExc_RuntimeError, "%s", rapt_last_error());
  }
}

}  // namespace rapt::python
