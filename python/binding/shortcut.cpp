#include "shortcut.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <tuple>
#include <utility>

namespace rapt::python {
namespace {

// A rapt._core.frameworks.Shortcut, which is never released.
struct Shortcut {
  nb::handle function;
  nb::handle dtype;
  bool takes_strides = false;
  std::optional<Query> current_device;
  // A model asks for one shape in layer after layer.
  std::vector<int64_t> latest_shape;
  nb::object latest_arguments;
};

Shortcut& shortcut_of(const Kind& kind, const rapt_tensor& descriptor) {
  // Guarded by the GIL.
  static auto* const known = new std::map<std::tuple<const Kind*, rapt_dtype, bool>, Shortcut>();
  const bool on_gpu = descriptor.device.kind == RAPT_CUDA;
  const std::tuple key{&kind, descriptor.dtype, on_gpu};
  if (const auto found = known->find(key); found != known->end()) return found->second;
  const nb::handle given = kind.framework.attr("shortcut")(descriptor.dtype, on_gpu).release();
  Shortcut shortcut;
  if (!given.is_none()) {
    shortcut.function = given.attr("function");
    shortcut.dtype = given.attr("dtype");
    shortcut.takes_strides = nb::cast<bool>(given.attr("takes_strides"));
    if (!given.attr("current_device").is_none())
      shortcut.current_device.emplace(given.attr("current_device"));
  }
  return known->try_emplace(key, shortcut).first->second;
}

// Invalid if the strides overflow.
nb::object arguments_for(const Shortcut& shortcut, const rapt_tensor& descriptor) {
  const nb::object shape = as_tuple(descriptor.shape, descriptor.ndim);
  if (!shortcut.takes_strides) return nb::make_tuple(shape, shortcut.dtype);

  std::array<int64_t, kMaxRank> strides{};
  int64_t elements = 1;
  for (int32_t axis = descriptor.ndim - 1; axis >= 0; --axis) {
    strides[axis] = elements;
    if (__builtin_mul_overflow(elements, std::max<int64_t>(descriptor.shape[axis], 1), &elements))
      return {};
  }
  return nb::make_tuple(shape, as_tuple(strides.data(), descriptor.ndim), shortcut.dtype);
}

}  // namespace

nb::object allocate_by_shortcut(const Kind& kind, const rapt_tensor& descriptor) {
  Shortcut& shortcut = shortcut_of(kind, descriptor);
  if (!shortcut.function.is_valid()) return {};
  if (shortcut.current_device &&
      std::cmp_not_equal(as_size((*shortcut.current_device)()), descriptor.device.index))
    return {};
  const std::span shape(descriptor.shape, descriptor.ndim);
  if (!shortcut.latest_arguments.is_valid() || !std::ranges::equal(shape, shortcut.latest_shape)) {
    nb::object fresh = arguments_for(shortcut, descriptor);
    if (!fresh.is_valid()) return {};
    shortcut.latest_shape.assign(shape.begin(), shape.end());
    shortcut.latest_arguments = std::move(fresh);
  }
  const nb::object arguments = shortcut.latest_arguments;  // another thread may replace them
  nb::object tensor = nb::steal(PyObject_Call(shortcut.function.ptr(), arguments.ptr(), nullptr));
  if (!tensor.is_valid()) throw nb::python_error();
  return tensor;
}

nb::object as_tuple(const int64_t* values, int32_t count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int32_t index = 0; index < count; ++index)
    PyTuple_SetItem(tuple.ptr(), index, nb::int_(values[index]).release().ptr());
  return tuple;
}

}  // namespace rapt::python
