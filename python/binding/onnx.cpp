#include "rapt/onnx.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include "functions.hpp"
#include "runner.hpp"
#include "scalars.hpp"

namespace rapt::python {
namespace {

// The arguments of rapt.onnx_attention, in the order of its signature.
struct Given {
  nb::handle q, k, v, attn_mask, past_key, past_value, nonpad_kv_seqlen, num_outputs;
  nb::handle is_causal, q_num_heads, kv_num_heads, qk_matmul_output_mode, scale, softcap;
  nb::handle softmax_precision, left_window_size, right_window_size, kernel;
};

constexpr std::array kOutputs{
    std::pair{"Y", &rapt_onnx_attention_args::y},
    std::pair{"present_key", &rapt_onnx_attention_args::present_key},
    std::pair{"present_value", &rapt_onnx_attention_args::present_value},
    std::pair{"qk_matmul_output", &rapt_onnx_attention_args::qk_matmul_output}};

int64_t read_attribute(const char* name, nb::handle value, int64_t absent = 0) {
  return value.is_none() ? absent : read_integer(name, value);
}

void read_attributes(rapt_onnx_attention_args& args, const Given& given) {
  args.is_causal = read_flag("is_causal", given.is_causal) ? 1 : 0;
  args.q_num_heads = read_attribute("q_num_heads", given.q_num_heads);
  args.kv_num_heads = read_attribute("kv_num_heads", given.kv_num_heads);
  args.qk_matmul_output_mode = read_attribute("qk_matmul_output_mode", given.qk_matmul_output_mode);
  args.softmax_precision = read_attribute("softmax_precision", given.softmax_precision);
  args.has_window = 1;
  args.left_window_size = read_attribute("left_window_size", given.left_window_size, -1);
  args.right_window_size = read_attribute("right_window_size", given.right_window_size, -1);
  args.has_scale = given.scale.is_none() ? 0 : 1;
  if (args.has_scale != 0) args.scale = read_real("scale", given.scale);
  if (!given.softcap.is_none()) args.softcap = read_real("softcap", given.softcap);
  if (!given.kernel.is_none()) args.kernel = read_text("kernel", given.kernel);
}

// The outputs that were asked for have no memory yet.
rapt_onnx_attention_args read_args(Tensors& tensors, const Given& given) {
  rapt_onnx_attention_args args{};
  args.size = sizeof args;
  args.q = tensors.leader();
  args.k = tensors.read("K", given.k);
  args.v = tensors.read("V", given.v);
  args.attn_mask = tensors.read_optional("attn_mask", given.attn_mask, Lists::mask);
  args.past_key = tensors.read_optional("past_key", given.past_key, Lists::refused);
  args.past_value = tensors.read_optional("past_value", given.past_value, Lists::refused);
  args.nonpad_kv_seqlen =
      tensors.read_optional("nonpad_kv_seqlen", given.nonpad_kv_seqlen, Lists::integers);
  read_attributes(args, given);

  const int64_t count = read_integer("num_outputs", given.num_outputs);
  if (count < 1 || count > std::ssize(kOutputs))
    raise(PyExc_ValueError, "num_outputs is %R; it needs 1, 2, 3 or 4", given.num_outputs.ptr());
  rapt_onnx_shapes shapes{};
  shapes.size = sizeof shapes;
  check(rapt_onnx_attention_shapes(&args, &shapes));
  for (int64_t index = 0; index < count; ++index) {
    const rapt_onnx_shape& output = shapes.outputs[index];
    args.*kOutputs[index].second =
        tensors.describe({output.shape, static_cast<size_t>(output.ndim)}, output.dtype);
  }
  return args;
}

rapt_status run(const rapt_onnx_attention_args* args, const rapt_context* context) {
  return rapt_onnx_attention(args, context, nullptr);
}

nb::tuple onnx_attention(const nb::tuple& values) {
  const auto given = unpack<Given>(values);
  Tensors tensors("Q", given.q);
  rapt_onnx_attention_args args = read_args(tensors, given);
  nb::list outputs;
  for (const auto& [name, member] : kOutputs) {
    if ((args.*member).dtype != RAPT_ABSENT) outputs.append(tensors.allocate(name, args.*member));
  }
  Runner(tensors).run(run, args);
  return nb::tuple(outputs);
}

nb::tuple explain_onnx_attention(const nb::tuple& values) {
  const auto given = unpack<Given>(values);
  Tensors tensors("Q", given.q);
  const rapt_onnx_attention_args args = read_args(tensors, given);
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  check(rapt_onnx_attention_explain(&args, nullptr, &explanation));
  return nb::make_tuple(explanation.kernel, explanation.workspace_bytes, explanation.declined);
}

// The kernel for a call of these sizes, which are (B, Hq, Hkv, Sq, Skv, D, Dv). Without `gpu`, it
// is on the CPU. A page size of 0 stands for dense keys.
const char* kernel_for_sizes(const std::array<int64_t, 7>& sizes, rapt_dtype dtype,
                             std::optional<int32_t> gpu, bool masked, double softcap,
                             int64_t page_size) {
  const auto [batch, heads, kv_heads, queries, keys, dim, v_dim] = sizes;
  const rapt_device device = gpu ? rapt_device{RAPT_CUDA, *gpu} : rapt_device{};
  const int64_t pages = page_size > 0 ? (keys + page_size - 1) / page_size : 1;
  const int64_t rows = page_size > 0 ? page_size : keys;
  const std::array<std::array<int64_t, 4>, 5> shapes{{{batch, heads, queries, dim},
                                                      {batch * pages, kv_heads, rows, dim},
                                                      {batch * pages, kv_heads, rows, v_dim},
                                                      {batch, 1, queries, keys},
                                                      {batch, pages}}};
  const auto tensor = [&](size_t index, rapt_dtype type, int32_t rank = 4) {
    return rapt_tensor{nullptr, type, rank, shapes[index].data(), nullptr, device};
  };
  rapt_attention_args args{};
  args.size = sizeof args;
  args.q = tensor(0, dtype);
  args.k = tensor(1, dtype);
  args.v = tensor(2, dtype);
  if (masked) args.mask = tensor(3, dtype);
  if (page_size > 0) {
    args.page_table = tensor(4, RAPT_INT32, 2);
    args.kv_lens = tensor(4, RAPT_INT32, 1);
  }
  args.softcap = softcap;
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  check(rapt_explain(&args, &explanation));
  return explanation.kernel;
}

}  // namespace

void define_onnx(nb::module_& module) {
  module.def("onnx_attention", onnx_attention);
  module.def("explain_onnx_attention", explain_onnx_attention);
  module.def("kernel_for_sizes", kernel_for_sizes, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg(), nb::arg());
}

}  // namespace rapt::python
