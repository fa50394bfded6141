// The library's observer, as a Python function.
#include "functions.hpp"

namespace rapt::python {
namespace {

PyObject* python_observer = nullptr;  // guarded by the GIL

// Any thread may call the library, and none holds the GIL while it does.
void tell_python(const rapt_call* call) {
  const nb::gil_scoped_acquire gil;
  if (python_observer == nullptr) return;
  try {
    nb::borrow(python_observer)(call->kernel, call->batch, call->q_heads, call->kv_heads,
                                call->queries, call->keys, call->head_size, call->v_head_size,
                                call->features);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("rapt.record");
  }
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
