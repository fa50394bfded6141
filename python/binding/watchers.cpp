#include "watchers.hpp"

namespace rapt::python {
namespace {

// Deeper than any valid argument. It ends the search in a list that holds itself.
constexpr int kMostDepth = 8;

bool is_true(const nb::object& value) {
  return !value.is(Py_False) && PyObject_IsTrue(value.ptr()) != 0;
}

}  // namespace

template <class Size, class Item>
bool WatcherSearch::among(nb::handle items, Size size, Item item) {
  if (depth_ == kMostDepth) return false;
  ++depth_;
  const Py_ssize_t count = size(items.ptr());
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyObject* member = item(items.ptr(), index);
    if (member == nullptr) throw nb::python_error();
    if (member != Py_None && finds_watcher(nb::borrow(member))) return true;
  }
  --depth_;
  return false;
}

bool WatcherSearch::is_intercepted(const Autograd& autograd) {
  asked_ = true;
  for (const Query& probe : autograd.probes) {
    if (is_true(probe())) return true;
  }
  if (thorough_ && is_true(autograd.is_transformed())) return true;
  records_gradients_ = is_true(autograd.is_grad_enabled());
  PyObject* level = PyDict_GetItem(autograd.forward_mode.ptr(), autograd.dual_level.ptr());
  return nb::cast<int>(nb::handle(level != nullptr ? level : Py_None)) >= 0;
}

bool WatcherSearch::is_watched(nb::handle tensor, const Autograd& autograd) {
  if (!asked_ && is_intercepted(autograd)) return true;
  return records_gradients_ && is_true(autograd.requires_grad(tensor));
}

bool WatcherSearch::finds_watcher(nb::handle argument) {
  if (Py_TYPE(argument.ptr()) == latest_kind.first && latest_kind.second->autograd != nullptr)
    return is_watched(argument, *latest_kind.second->autograd);
  return !argument.is_none() && looks_inside(argument);
}

bool WatcherSearch::looks_inside(nb::handle argument) {
  const PyTypeObject* type = Py_TYPE(argument.ptr());
  if (type == &PyBool_Type || type == &PyLong_Type || type == &PyFloat_Type ||
      type == &PyUnicode_Type)
    return false;
  if (type == &PyTuple_Type) return among(argument, PyTuple_Size, PyTuple_GetItem);
  if (type == &PyList_Type) return among(argument, PyList_Size, PyList_GetItem);
  if (type == &PyDict_Type) return finds_watcher(nb::borrow<nb::dict>(argument).values());

  const Kind& kind = kind_of(argument);
  if (kind.is_quantized)
    return finds_watcher(nb::getattr(argument, "data")) ||
           finds_watcher(nb::getattr(argument, "scale"));
  return kind.autograd != nullptr && is_watched(argument, *kind.autograd);
}

}  // namespace rapt::python
