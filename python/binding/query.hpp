// Asking a framework something at every call, as cheaply as it allows.
#pragma once

#include "errors.hpp"

namespace rapt::python {

// A function of no arguments, or a method or property of none but its object. One that is written
// in C is called as C, which halves its cost. It is never released.
class Query {
 public:
  explicit Query(nb::handle callable);

  // A method's object must be of its class.
  nb::object operator()(nb::handle object = {}) const {
    if (function_ == nullptr && getter_ == nullptr) return ask_python(object);
    PyObject* answer = getter_ != nullptr ? getter_->get(object.ptr(), getter_->closure)
                                          : function_(object ? object.ptr() : self_, nullptr);
    if (answer == nullptr) throw nb::python_error();
    return nb::steal(answer);
  }

 private:
  [[nodiscard]] nb::object ask_python(nb::handle object) const;

  nb::handle callable_;
  PyCFunction function_ = nullptr;
  PyObject* self_ = nullptr;
  const PyGetSetDef* getter_ = nullptr;
};

// An answer that is a count or an address.
inline size_t as_size(const nb::object& number) {
  const size_t size = PyLong_AsSize_t(number.ptr());
  if (size == SIZE_MAX && PyErr_Occurred() != nullptr) throw nb::python_error();
  return size;
}

}  // namespace rapt::python
