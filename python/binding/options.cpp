#include "options.hpp"

#include "scalars.hpp"

namespace rapt::python {
namespace {

using Args = rapt_attention_args;

template <rapt_tensor Args::*kField, Lists kLists>
constexpr Option tensor(const char* name) {
  const auto read = [](AttentionCall& call, const char* own, nb::handle value) {
    call.args.*kField = call.tensors.read_optional(own, value, kLists);
  };
  return {name, read, kLists != Lists::integers};
}

template <auto kField>
void flag(AttentionCall& call, const char* name, nb::handle value) {
  call.args.*kField = read_flag(name, value) ? 1 : 0;
}

template <auto kField>
void real(AttentionCall& call, const char* name, nb::handle value) {
  if (!value.is_none()) call.args.*kField = read_real(name, value);
}

void layout(AttentionCall& call, const char* /*name*/, nb::handle value) {
  call.args.layout = read_layout(value);
}

void scale(AttentionCall& call, const char* name, nb::handle value) {
  call.args.has_scale = value.is_none() ? 0 : 1;
  real<&Args::scale>(call, name, value);
}

void require_pair(const char* name, nb::handle value, const char* members) {
  const Py_ssize_t count = PySequence_Size(value.ptr());
  if (count == 2) return;
  PyErr_Clear();
  raise(count < 0 ? PyExc_TypeError : PyExc_ValueError, "%s is %.80R; it needs two integers, %s",
        name, value.ptr(), members);
}

void window(AttentionCall& call, const char* name, nb::handle value) {
  if (value.is_none()) return;
  require_pair(name, value, "(left, right)");
  call.args.has_window = 1;
  call.args.window_left = read_integer("window's left side", nb::object(value[nb::int_(0)]));
  call.args.window_right = read_integer("window's right side", nb::object(value[nb::int_(1)]));
}

void index_block(AttentionCall& call, const char* name, nb::handle value) {
  if (value.is_none()) return;
  require_pair(name, value, "(rows, keys)");
  call.args.index_rows = read_integer("index_block's rows", nb::object(value[nb::int_(0)]));
  call.args.index_keys = read_integer("index_block's keys", nb::object(value[nb::int_(1)]));
  if (call.args.index_rows < 1 || call.args.index_keys < 1)
    raise(PyExc_ValueError, "%s is %.80R; it needs numbers of 1 or more", name, value.ptr());
}

bool is_tensor_or_list(nb::handle value) {
  return !PyLong_CheckExact(value.ptr()) &&
         (kind_of(value).is_tensor() || PySequence_Check(value.ptr()) != 0);
}

void shared_prefix(AttentionCall& call, const char* name, nb::handle value) {
  if (value.is_none()) return;
  if (is_tensor_or_list(value))
    call.args.shared_prefix_tensor = call.tensors.read(name, value, Lists::integers);
  else
    call.args.shared_prefix = read_integer(name, value);
}

void q_offset(AttentionCall& call, const char* name, nb::handle value) {
  if (value.is_none()) return;
  if (is_tensor_or_list(value)) {
    call.args.q_offsets = call.tensors.read(name, value, Lists::integers);
  } else {
    call.args.has_q_offset = 1;
    call.args.q_offset = read_integer(name, value);
  }
}

void num_splits(AttentionCall& call, const char* name, nb::handle value) {
  if (value.is_none()) return;
  call.args.num_splits = read_integer(name, value);
  if (call.args.num_splits < 1)
    raise(PyExc_ValueError, "%s is %R; it needs 1 or more, or None to choose", name, value.ptr());
}

void kernel(AttentionCall& call, const char* name, nb::handle value) {
  if (!value.is_none()) call.args.kernel = read_text(name, value);
}

void return_lse(AttentionCall& call, const char* name, nb::handle value) {
  call.return_lse = read_flag(name, value);
}

template <nb::handle AttentionCall::*kField>
void kept(AttentionCall& call, const char* /*name*/, nb::handle value) {
  call.*kField = value;
}

constexpr std::array kOptions{
    Option{"layout", layout},
    Option{"scale", scale, true},
    Option{"causal", flag<&Args::causal>},
    Option{"window", window},
    Option{"q_offset", q_offset},
    Option{"softcap", real<&Args::softcap>, true},
    tensor<&Args::mask, Lists::mask>("mask"),
    tensor<&Args::alibi_slopes, Lists::floats>("alibi_slopes"),
    tensor<&Args::sinks, Lists::floats>("sinks"),
    tensor<&Args::q_lens, Lists::integers>("q_lens"),
    tensor<&Args::kv_lens, Lists::integers>("kv_lens"),
    tensor<&Args::kv_starts, Lists::integers>("kv_starts"),
    tensor<&Args::cu_seqlens_q, Lists::integers>("cu_seqlens_q"),
    tensor<&Args::cu_seqlens_kv, Lists::integers>("cu_seqlens_kv"),
    tensor<&Args::page_table, Lists::integers>("page_table"),
    Option{"num_splits", num_splits},
    Option{"batch_invariant", flag<&Args::batch_invariant>},
    Option{"kernel", kernel},
    Option{"return_lse", return_lse},
    Option{"out", kept<&AttentionCall::out>, true},
    Option{"out_dtype", kept<&AttentionCall::out_dtype>},
    Option{"qv", kept<&AttentionCall::qv>, true},
    tensor<&Args::indices, Lists::integers>("indices"),
    Option{"index_block", index_block},
    tensor<&Args::key_ranges, Lists::integers>("key_ranges"),
    Option{"shared_prefix", shared_prefix},
};
static_assert(kOptions.size() <= GivenOptions::kCapacity);

const Option& option_named(PyObject* name) {
  // Names that are written in a program are interned, so their addresses mostly tell them apart.
  static const auto kInterned = [] {
    std::array<PyObject*, kOptions.size()> names{};
    for (size_t index = 0; index < names.size(); ++index)
      names[index] = PyUnicode_InternFromString(kOptions[index].name);
    return names;
  }();
  for (size_t index = 0; index < kOptions.size(); ++index) {
    if (kInterned[index] == name) return kOptions[index];
  }
  for (const Option& option : kOptions) {
    if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, option.name) == 0)
      return option;
  }
  raise(PyExc_TypeError, "attention() got an unexpected keyword argument %R", name);
}

size_t checked_count(Py_ssize_t count) {
  if (count < 0) throw nb::python_error();
  if (static_cast<size_t>(count) > GivenOptions::kCapacity)
    raise(PyExc_TypeError, "attention() got too many options");
  return count;
}

}  // namespace

// NOLINTBEGIN(*-member-init): only the first `count_` of `given_` are read
GivenOptions::GivenOptions(nb::handle dict) : count_(checked_count(PyDict_Size(dict.ptr()))) {
  PyObject* name = nullptr;
  Py_ssize_t position = 0;
  for (size_t index = 0; index < count_; ++index) {
    PyDict_Next(dict.ptr(), &position, &name, &given_[index].value);
    given_[index].option = &option_named(name);
  }
}

GivenOptions::GivenOptions(PyObject* names, PyObject* const* values)
    : count_(names != nullptr ? checked_count(PyTuple_Size(names)) : 0) {
  for (size_t index = 0; index < count_; ++index) {
    PyObject* name = PyTuple_GetItem(names, static_cast<Py_ssize_t>(index));
    given_[index] = {&option_named(name), values[index]};
  }
}
// NOLINTEND(*-member-init)

}  // namespace rapt::python
