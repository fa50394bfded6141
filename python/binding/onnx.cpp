#include "rapt/onnx.h"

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

}  // namespace

void define_onnx(nb::module_& module) {
  module.def("onnx_attention", onnx_attention);
  module.def("explain_onnx_attention", explain_onnx_attention);
}

}  // namespace rapt::python
