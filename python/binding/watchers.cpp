// Whether PyTorch must see a call: to trace it, or to record it for a backward pass.
#include "functions.hpp"

namespace rapt::python {
namespace {

bool is_true(const nb::object& value) {
  return !value.is(Py_False) && nb::cast<bool>(nb::bool_(value));
}

// Asks PyTorch about its state once, at the first of its tensors.
class Search {
 public:
  bool finds_watcher(nb::handle object) {
    if (object.is_none()) return false;
    const PyTypeObject* type = Py_TYPE(object.ptr());
    if (type == &PyBool_Type || type == &PyLong_Type || type == &PyFloat_Type ||
        type == &PyUnicode_Type)
      return false;
    if (type == &PyTuple_Type) return among(object, PyTuple_Size, PyTuple_GetItem);
    if (type == &PyList_Type) return among(object, PyList_Size, PyList_GetItem);

    const Kind& kind = kind_of(object);
    if (kind.is_quantized)
      return finds_watcher(nb::getattr(object, "data")) ||
             finds_watcher(nb::getattr(object, "scale"));
    if (kind.autograd == nullptr) return false;
    if (!asked_ && is_intercepted(*kind.autograd)) return true;
    static PyObject* const kRequiresGrad = PyUnicode_InternFromString("requires_grad");
    return records_gradients_ && is_true(nb::getattr(object, kRequiresGrad));
  }

 private:
  // Deeper than any valid argument. It ends the search in a list that holds itself.
  static constexpr int kMostDepth = 8;

  template <class Size, class Item>
  bool among(nb::handle items, Size size, Item item) {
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

  bool is_intercepted(const Autograd& autograd) {
    asked_ = true;
    for (const nb::handle probe : autograd.probes) {
      if (is_true(probe())) return true;
    }
    records_gradients_ = is_true(autograd.is_grad_enabled());
    return nb::cast<int>(nb::getattr(autograd.forward_mode, autograd.dual_level)) >= 0;
  }

  bool asked_ = false;
  bool records_gradients_ = false;
  int depth_ = 0;
};

}  // namespace

void define_watchers(nb::module_& module) {
  module.def("is_watched", [](nb::handle arguments) { return Search().finds_watcher(arguments); });
}

}  // namespace rapt::python
