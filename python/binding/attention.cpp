#include <algorithm>
#include <utility>

#include "functions.hpp"
#include "options.hpp"
#include "quantized.hpp"
#include "redirect.hpp"
#include "runner.hpp"
#include "watchers.hpp"

namespace rapt::python {
namespace {

constexpr Py_ssize_t kOperands = 3;

struct Operands {
  nb::handle q, k, v;
};

// Where q and v cannot make an output, there is none, and the library says what is wrong with them.
void describe_results(AttentionCall& call) {
  rapt_attention_args& args = call.args;
  const rapt_tensor& q = args.q;
  const bool quantized = args.q_scales.format != RAPT_UNSCALED;
  const rapt_dtype by_default = quantized ? RAPT_BFLOAT16 : q.dtype;
  if (!is_float(by_default) || q.ndim < 3 || q.ndim > 4 || args.v.ndim == 0) return;
  const rapt_dtype dtype = call.out_dtype.is_none()
                               ? by_default
                               : nb::cast<rapt_dtype>(helpers.float_type_code(call.out_dtype));
  if (call.out.is_none()) {
    std::array<int64_t, 4> shape{};
    std::copy_n(q.shape, q.ndim, shape.begin());
    shape[q.ndim - 1] = args.v.shape[args.v.ndim - 1];
    args.out = call.tensors.describe({shape.data(), static_cast<size_t>(q.ndim)}, dtype);
    args.fill |= RAPT_FILL_OUT;
  } else {
    read_out(call.tensors, call.out, args);
    const bool has_scales = args.out_scales.format != RAPT_UNSCALED;
    if (has_scales && !call.out_dtype.is_none())
      raise(PyExc_TypeError, "out_dtype is %S; it needs to be left out, as out is Quantized",
            helpers.type_name(dtype).ptr());
    if (!has_scales && args.out.dtype != dtype && is_float(args.out.dtype))
      raise(PyExc_TypeError, "out has type %S; it needs %S, %s",
            helpers.type_name(args.out.dtype).ptr(), helpers.type_name(dtype).ptr(),
            !call.out_dtype.is_none() ? "which out_dtype names"
            : quantized               ? "as q is Quantized, or an out_dtype"
                                      : "the type of q, or an out_dtype");
  }
  if (call.return_lse) {
    const rapt_dtype lse_type = q.dtype == RAPT_FLOAT64 ? RAPT_FLOAT64 : RAPT_FLOAT32;
    args.lse = describe_lse(call.tensors, q, args.layout, lse_type);
    args.fill |= RAPT_FILL_LSE;
  }
}

void read_scales(AttentionCall& call, const Operands& given) {
  rapt_attention_args& args = call.args;
  args.q_scales = scales_of(call.tensors, "q.scale", given.q, args.q);
  args.k_scales = scales_of(call.tensors, "k.scale", given.k, args.k);
  args.v_scales = scales_of(call.tensors, "v.scale", given.v, args.v);
  const bool paged = args.page_table.dtype != RAPT_ABSENT;
  check_axes("q", given.q, args.layout, false);
  check_axes("k", given.k, args.layout, paged);
  check_axes("v", given.v, args.layout, paged);
}

void read_qv(AttentionCall& call) {
  rapt_attention_args& args = call.args;
  args.qv = call.tensors.read("qv", data_of(call.qv));
  args.qv_scales = scales_of(call.tensors, "qv.scale", call.qv, args.qv);
  check_axes("qv", call.qv, args.layout, false);
}

void read_call(AttentionCall& call, const Operands& given, const GivenOptions& options) {
  rapt_attention_args& args = call.args;
  args.size = sizeof args;
  args.q = call.tensors.leader();
  args.k = call.tensors.read("k", data_of(given.k));
  args.v = call.tensors.read("v", data_of(given.v));
  for (const auto [option, value] : options.all()) option->read(call, option->name, value);
  if (kind_of(given.q).is_quantized || kind_of(given.k).is_quantized ||
      kind_of(given.v).is_quantized)
    read_scales(call, given);
  if (!call.qv.is_none()) read_qv(call);
  describe_results(call);
}

rapt_explanation explain_args(const rapt_attention_args& args) {
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  check(rapt_explain(&args, &explanation));
  return explanation;
}

nb::object attend(const Operands& given, const GivenOptions& options) {
  Tensors tensors("q", data_of(given.q));
  AttentionCall call{tensors};
  read_call(call, given, options);
  rapt_attention_args& args = call.args;
  nb::handle out = call.out;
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

nb::object attention(nb::handle q, nb::handle k, nb::handle v, nb::handle options) {
  return attend({q, k, v}, GivenOptions(options));
}

// None where PyTorch must see the call.
nb::object attend_unless_watched(const Operands& given, const GivenOptions& options) {
  WatcherSearch search(false);
  for (const nb::handle operand : {given.q, given.k, given.v}) {
    if (search.finds_watcher(operand)) return nb::none();
  }
  for (const auto [option, value] : options.all()) {
    if ((option->is_differentiable || !search.has_asked()) && search.finds_watcher(value))
      return nb::none();
  }
  return attend(given, options);
}

// None also where Python must bind the operands.
nb::object try_attention(nb::handle operands, nb::handle dict) {
  if (PyTuple_Size(operands.ptr()) != kOperands) return nb::none();
  const auto given = unpack<Operands>(nb::borrow<nb::tuple>(operands));
  return attend_unless_watched(given, GivenOptions(dict));
}

vectorcallfunc run_python_body = nullptr;

// Does what rapt.attention's body begins with, without a frame or a dict of options, and leaves
// every other case to that body.
PyObject* enter_attention(PyObject* function, PyObject* const* arguments, size_t flagged_count,
                          PyObject* names) {
  if (PyVectorcall_NARGS(flagged_count) == kOperands) {
    try {
      nb::object result = attend_unless_watched({arguments[0], arguments[1], arguments[2]},
                                                GivenOptions(names, arguments + kOperands));
      if (!result.is_none()) return result.release().ptr();
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_ValueError)) {
        error.restore();
        return nullptr;
      }
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception& error) {
      return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
  }
  return run_python_body(function, arguments, flagged_count, names);
}

// The function stays a Python function, which torch.compile can read. Where an interpreter runs its
// body without asking the slot, as 3.11 does for a plain call, only the saving is lost.
void enter_directly(nb::handle function) {
  vectorcallfunc& slot = vectorcall_slot(function.ptr());
  if (slot != enter_attention) run_python_body = std::exchange(slot, enter_attention);
}

nb::tuple explain(nb::handle q, nb::handle k, nb::handle v, nb::handle dict) {
  const GivenOptions options(dict);
  Tensors tensors("q", data_of(q));
  AttentionCall call{tensors};
  read_call(call, {q, k, v}, options);
  const rapt_explanation explanation = explain_args(call.args);
  return nb::make_tuple(explanation.kernel, explanation.workspace_bytes, explanation.declined,
                        explanation.prefix_kernel != nullptr ? explanation.prefix_kernel : "");
}

}  // namespace

void define_attention(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("attention", attention, any, any, any, nb::arg());
  module.def("try_attention", try_attention);
  module.def("enter_directly", enter_directly);
  module.def("explain", explain, any, any, any, nb::arg());
}

}  // namespace rapt::python
