#include "scalars.hpp"

#include <string_view>

namespace rapt::python {
namespace {

[[noreturn]] void wrong_type(const char* name, nb::handle value, const char* needed) {
  PyErr_Clear();
  raise(PyExc_TypeError, "%s is %.80R; it needs %s", name, value.ptr(), needed);
}

}  // namespace

bool read_flag(const char* name, nb::handle value) {
  const int truth = PyUnicode_Check(value.ptr()) ? -1 : PyObject_IsTrue(value.ptr());
  if (truth < 0) wrong_type(name, value, "True or False");
  return truth != 0;
}

double read_real(const char* name, nb::handle value) {
  const double real = PyFloat_AsDouble(value.ptr());
  if (real == -1 && PyErr_Occurred() != nullptr) wrong_type(name, value, "a number");
  return real;
}

int64_t read_integer(const char* name, nb::handle value) {
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) return overflow > 0 ? INT64_MAX : INT64_MIN;
  if (integer == -1 && PyErr_Occurred() != nullptr) wrong_type(name, value, "an integer");
  return integer;
}

const char* read_text(const char* name, nb::handle value) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) wrong_type(name, value, "a string");
  return text;
}

const char* layout_name(rapt_layout layout) {
  return layout == RAPT_BHSD ? "bhsd" : layout == RAPT_BSHD ? "bshd" : "thd";
}

rapt_layout read_layout(nb::handle value) {
  const std::string_view text = read_text("layout", value);
  for (const rapt_layout layout : {RAPT_BHSD, RAPT_BSHD, RAPT_THD}) {
    if (text == layout_name(layout)) return layout;
  }
  raise(PyExc_ValueError, "layout is %.80R; it needs 'bhsd', 'bshd' or 'thd'", value.ptr());
}

}  // namespace rapt::python
