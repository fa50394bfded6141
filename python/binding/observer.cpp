// The library's observer, as a Python function.
#include "exiting.hpp"
#include "functions.hpp"

namespace rapt::python {
namespace {

PyObject* python_observer = nullptr;  // guarded by the GIL

// Any thread may call the library, and none holds the GIL while it does. An exit may end the thread
// anywhere in here, so nothing here has a destructor.
void tell_python(const rapt_call* call) {
  if (Py_IsInitialized() == 0) return;
  or_sleep_through_exit([call] {
    const PyGILState_STATE state = PyGILState_Ensure();
    if (PyObject* observer = Py_XNewRef(python_observer)) {
      PyObject* result = PyObject_CallFunction(
          observer, "sLLLLLLLs", call->kernel, call->batch, call->q_heads, call->kv_heads,
          call->queries, call->keys, call->head_size, call->v_head_size, call->features);
      if (result == nullptr) PyErr_WriteUnraisable(observer);
      Py_XDECREF(result);
      Py_DECREF(observer);
    }
    PyGILState_Release(state);
  });
}

void set_observer(nb::handle observer) {
  const nb::object previous = nb::steal(python_observer);
  python_observer = observer.is_none() ? nullptr : observer.inc_ref().ptr();
  rapt_set_observer(observer.is_none() ? nullptr : tell_python);
}

}  // namespace

void define_observer(nb::module_& module) {
  module.def("set_observer", set_observer, nb::arg().none());
}

}  // namespace rapt::python
