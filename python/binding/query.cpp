#include "query.hpp"

#include <string_view>

namespace rapt::python {
namespace {

// The entry that a descriptor was made from, in that table of its class.
template <class Entry>
const Entry* entry_of(nb::handle descriptor, int table, const char* Entry::*name) {
  const nb::object owner = descriptor.attr("__objclass__");
  const nb::str wanted(descriptor.attr("__name__"));
  const auto* entry = static_cast<const Entry*>(
      PyType_GetSlot(reinterpret_cast<PyTypeObject*>(owner.ptr()), table));
  for (; entry != nullptr && entry->*name != nullptr; ++entry) {
    if (std::string_view(entry->*name) == wanted.c_str()) return entry;
  }
  return nullptr;
}

}  // namespace

Query::Query(nb::handle callable) : callable_(callable.inc_ref()) {
  const PyTypeObject* type = Py_TYPE(callable.ptr());
  if (type == &PyCFunction_Type && PyCFunction_GetFlags(callable.ptr()) == METH_NOARGS) {
    function_ = PyCFunction_GetFunction(callable.ptr());
    self_ = PyCFunction_GetSelf(callable.ptr());
  } else if (type == &PyMethodDescr_Type) {
    const PyMethodDef* method = entry_of(callable, Py_tp_methods, &PyMethodDef::ml_name);
    if (method != nullptr && method->ml_flags == METH_NOARGS) function_ = method->ml_meth;
  } else if (type == &PyGetSetDescr_Type) {
    getter_ = entry_of(callable, Py_tp_getset, &PyGetSetDef::name);
  }
}

nb::object Query::ask_python(nb::handle object) const {
  if (!object) return callable_();
  return PyCallable_Check(callable_.ptr()) != 0 ? callable_(object)
                                                : callable_.attr("__get__")(object);
}

}  // namespace rapt::python
