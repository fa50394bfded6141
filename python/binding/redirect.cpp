// Python calls an object through its vectorcall slot (PEP 590) where that is set, and through
// tp_call otherwise. A built-in that takes a tuple and a dict leaves the slot empty. Filling it is
// one store under the GIL, so it is safe beside other threads, and the function keeps its identity
// and hash.
#undef Py_LIMITED_API  // which hides where the slot is
#include "redirect.hpp"

#include <Python.h>

namespace rapt::python {
namespace {

PyObject* current_target = nullptr;  // guarded by the GIL

PyObject* call_target(PyObject* /*builtin*/, PyObject* const* arguments, size_t count,
                      PyObject* keywords) {
  PyObject* target = current_target;
  Py_IncRef(target);  // another thread may end the redirection meanwhile
  PyObject* result = PyObject_Vectorcall(target, arguments, count, keywords);
  Py_DecRef(target);
  return result;
}

}  // namespace

vectorcallfunc& vectorcall_slot(PyObject* function) {
  return *reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(function) +
                                            Py_TYPE(function)->tp_vectorcall_offset);
}

bool redirect(PyObject* builtin, PyObject* target) {
  if (PyCFunction_CheckExact(builtin) == 0 || (PyCFunction_GetFlags(builtin) & METH_VARARGS) == 0) {
    PyErr_Format(PyExc_TypeError, "%R cannot be redirected; it needs to be a built-in", builtin);
    return false;
  }
  PyObject* previous = current_target;
  current_target = target == Py_None ? nullptr : target;
  Py_IncRef(current_target);
  vectorcall_slot(builtin) = current_target != nullptr ? call_target : nullptr;
  Py_DecRef(previous);
  return true;
}

}  // namespace rapt::python
