#include <algorithm>

#include "functions.hpp"
#include "quantized.hpp"
#include "runner.hpp"
#include "scalars.hpp"
#include "watchers.hpp"

namespace rapt::python {
namespace {

// The arguments of rapt.attention, in the order of its signature.
struct Given {
  nb::handle q, k, v, layout, scale, causal, window, q_offset, softcap, mask, alibi_slopes, sinks;
  nb::handle q_lens, kv_lens, kv_starts, cu_seqlens_q, cu_seqlens_kv, page_table;
  nb::handle num_splits, batch_invariant, kernel, return_lse, out, out_dtype;
};

// Of rapt.attention's options, at their places in Given. They are never released.
constexpr size_t kOperands = 3;
using Arguments = std::array<nb::handle, sizeof(Given) / sizeof(nb::handle)>;
Arguments option_names;
Arguments option_defaults;

void read_window(rapt_attention_args& args, nb::handle window) {
  if (window.is_none() || window.is(std::bit_cast<Given>(option_defaults).window)) return;
  const Py_ssize_t sides = PySequence_Size(window.ptr());
  if (sides != 2) {
    PyErr_Clear();
    raise(sides < 0 ? PyExc_TypeError : PyExc_ValueError,
          "window is %.80R; it needs two integers, (left, right)", window.ptr());
  }
  args.has_window = 1;
  args.window_left = read_integer("window's left side", nb::object(window[nb::int_(0)]));
  args.window_right = read_integer("window's right side", nb::object(window[nb::int_(1)]));
}

void read_q_offset(rapt_attention_args& args, Tensors& tensors, nb::handle offset) {
  if (offset.is_none()) return;
  if (kind_of(offset).is_tensor() || PySequence_Check(offset.ptr()) != 0) {
    args.q_offsets = tensors.read("q_offset", offset, Lists::integers);
  } else {
    args.has_q_offset = 1;
    args.q_offset = read_integer("q_offset", offset);
  }
}

void read_options(rapt_attention_args& args, const Given& given) {
  args.layout = read_layout(given.layout);
  args.causal = read_flag("causal", given.causal) ? 1 : 0;
  args.batch_invariant = read_flag("batch_invariant", given.batch_invariant) ? 1 : 0;
  args.has_scale = given.scale.is_none() ? 0 : 1;
  if (args.has_scale != 0) args.scale = read_real("scale", given.scale);
  if (!given.softcap.is_none()) args.softcap = read_real("softcap", given.softcap);
  if (!given.kernel.is_none()) args.kernel = read_text("kernel", given.kernel);
  if (!given.num_splits.is_none()) {
    args.num_splits = read_integer("num_splits", given.num_splits);
    if (args.num_splits < 1)
      raise(PyExc_ValueError, "num_splits is %R; it needs 1 or more, or None to choose",
            given.num_splits.ptr());
  }
  read_window(args, given.window);
}

// Where q and v cannot make an output, there is none, and the library says what is wrong with them.
void outline_results(rapt_attention_args& args, Tensors& tensors, const Given& given) {
  const rapt_tensor& q = args.q;
  const bool quantized = args.q_scales.format != RAPT_UNSCALED;
  const rapt_dtype usual = quantized ? RAPT_BFLOAT16 : q.dtype;
  if (!is_float(usual) || q.ndim < 3 || q.ndim > 4 || args.v.ndim == 0) return;
  const rapt_dtype dtype = given.out_dtype.is_none()
                               ? usual
                               : nb::cast<rapt_dtype>(helpers.float_type_code(given.out_dtype));
  if (given.out.is_none()) {
    std::array<int64_t, 4> shape{};
    std::copy_n(q.shape, q.ndim, shape.begin());
    shape[q.ndim - 1] = args.v.shape[args.v.ndim - 1];
    args.out = tensors.outline({shape.data(), static_cast<size_t>(q.ndim)}, dtype);
    args.fill |= RAPT_FILL_OUT;
  } else {
    args.out = tensors.write("out", given.out);
    if (args.out.dtype != dtype && is_float(args.out.dtype))
      raise(PyExc_TypeError, "out has type %S; it needs %S, %s",
            helpers.type_name(args.out.dtype).ptr(), helpers.type_name(dtype).ptr(),
            !given.out_dtype.is_none() ? "which out_dtype names"
            : quantized                ? "as q is Quantized, or an out_dtype"
                                       : "the type of q, or an out_dtype");
  }
  if (read_flag("return_lse", given.return_lse)) {
    args.lse =
        outline_lse(tensors, q, args.layout, q.dtype == RAPT_FLOAT64 ? RAPT_FLOAT64 : RAPT_FLOAT32);
    args.fill |= RAPT_FILL_LSE;
  }
}

rapt_attention_args read_args(Tensors& tensors, const Given& given) {
  rapt_attention_args args{};
  args.size = sizeof args;
  args.q = tensors.leader();
  args.k = tensors.read("k", data_of(given.k));
  args.v = tensors.read("v", data_of(given.v));
  args.q_scales = scales_of(tensors, "q.scale", given.q, args.q);
  args.k_scales = scales_of(tensors, "k.scale", given.k, args.k);
  args.v_scales = scales_of(tensors, "v.scale", given.v, args.v);
  args.mask = tensors.read_optional("mask", given.mask, Lists::mask);
  args.alibi_slopes = tensors.read_optional("alibi_slopes", given.alibi_slopes, Lists::floats);
  args.sinks = tensors.read_optional("sinks", given.sinks, Lists::floats);
  args.q_lens = tensors.read_optional("q_lens", given.q_lens, Lists::integers);
  args.kv_lens = tensors.read_optional("kv_lens", given.kv_lens, Lists::integers);
  args.kv_starts = tensors.read_optional("kv_starts", given.kv_starts, Lists::integers);
  args.cu_seqlens_q = tensors.read_optional("cu_seqlens_q", given.cu_seqlens_q, Lists::integers);
  args.cu_seqlens_kv = tensors.read_optional("cu_seqlens_kv", given.cu_seqlens_kv, Lists::integers);
  args.page_table = tensors.read_optional("page_table", given.page_table, Lists::integers);
  read_q_offset(args, tensors, given.q_offset);
  read_options(args, given);
  check_axes("q", given.q, given.layout, false);
  check_axes("k", given.k, given.layout, !given.page_table.is_none());
  check_axes("v", given.v, given.layout, !given.page_table.is_none());
  outline_results(args, tensors, given);
  return args;
}

rapt_explanation explain_args(const rapt_attention_args& args) {
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  check(rapt_explain(&args, &explanation));
  return explanation;
}

nb::object attend(const Given& given) {
  Tensors tensors("q", data_of(given.q));
  rapt_attention_args args = read_args(tensors, given);
  nb::handle out = given.out;
  nb::handle lse;
  try {
    if (out.is_none() && args.out.dtype != RAPT_ABSENT) out = tensors.allocate("out", args.out);
    if (args.lse.dtype != RAPT_ABSENT) lse = tensors.allocate("lse", args.lse);
  } catch (const nb::python_error&) {
    explain_args(args);  // if the results' size comes from a bad argument, that is the error
    throw;
  }
  Runner(tensors).run(rapt_attention, args);
  return lse.is_valid() ? nb::make_tuple(out, lse) : nb::borrow(out);
}

nb::object attention(const nb::tuple& values) { return attend(unpack<Given>(values)); }

void set_attention_defaults(const nb::dict& defaults) {
  if (kOperands + defaults.size() != option_names.size())
    raise(PyExc_TypeError, "wrong number of options");
  size_t place = kOperands;
  for (const auto [name, value] : defaults) {
    option_names[place] = name.inc_ref();
    option_defaults[place++] = value.inc_ref();
  }
}

// None where Python must bind the arguments, or PyTorch must see the call. Names that are written
// in a program are interned, so their addresses tell them apart.
nb::object try_attention(nb::handle operands, nb::handle options) {
  if (PyTuple_Size(operands.ptr()) != kOperands) return nb::none();
  Arguments arguments = option_defaults;
  WatcherSearch search(false);
  for (size_t place = 0; place < kOperands; ++place) {
    arguments[place] = PyTuple_GetItem(operands.ptr(), static_cast<Py_ssize_t>(place));
    if (search.finds_watcher(arguments[place])) return nb::none();
  }
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(options.ptr(), &position, &name, &value) != 0;) {
    const auto* found = std::ranges::find(option_names, name, [](auto each) { return each.ptr(); });
    if (found == option_names.end() || search.finds_watcher(value)) return nb::none();
    arguments[found - option_names.begin()] = value;
  }
  return attend(std::bit_cast<Given>(arguments));
}

nb::tuple explain(const nb::tuple& values) {
  const auto given = unpack<Given>(values);
  Tensors tensors("q", data_of(given.q));
  const rapt_explanation explanation = explain_args(read_args(tensors, given));
  return nb::make_tuple(explanation.kernel, explanation.workspace_bytes, explanation.declined);
}

}  // namespace

void define_attention(nb::module_& module) {
  module.def("attention", attention);
  module.def("set_attention_defaults", set_attention_defaults);
  module.def("try_attention", try_attention);
  module.def("explain", explain);
}

}  // namespace rapt::python
