// The keyword arguments of rapt.attention: one table says how each is read.
#pragma once

#include "tensors.hpp"

namespace rapt::python {

// A call as its options are read. An option that is left out keeps the zero that it has here, which
// must mean what its default in Python means.
struct AttentionCall {
  Tensors& tensors;
  rapt_attention_args args{};
  // These are read once the other options are known, or have no field of their own in `args`.
  nb::handle qv = Py_None;
  nb::handle out = Py_None;
  nb::handle out_dtype = Py_None;
  bool return_lse = false;
};

struct Option {
  const char* name;
  void (*read)(AttentionCall& call, const char* name, nb::handle value);
  bool is_differentiable = false;  // it may be a tensor that needs a gradient
};

// The options that one call names, with their values. Their source must outlive this, unchanged.
class GivenOptions {
 public:
  struct Given {
    const Option* option;
    PyObject* value;
  };

  explicit GivenOptions(nb::handle dict);
  // As a vectorcall has them: a tuple of names, or null for none.
  GivenOptions(PyObject* names, PyObject* const* values);

  [[nodiscard]] std::span<const Given> all() const { return {given_.data(), count_}; }

  static constexpr size_t kCapacity = 64;

 private:
  std::array<Given, kCapacity> given_;
  size_t count_;
};

}  // namespace rapt::python
