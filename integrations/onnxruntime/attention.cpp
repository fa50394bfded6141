// ONNX's Attention.
#include "onnxruntime/attention_kernel.hpp"
#include "onnxruntime/operators.hpp"

namespace rapt::ort {
namespace {

class Attention final : public AttentionKernel {
 public:
  explicit Attention(const OrtKernelInfo* info) : AttentionKernel(info) {
    const Attributes attributes(info);
    args_.size = sizeof args_;
    args_.is_causal = attributes.integer("is_causal").value_or(0);
    args_.q_num_heads = attributes.integer("q_num_heads").value_or(0);
    args_.kv_num_heads = attributes.integer("kv_num_heads").value_or(0);
    args_.qk_matmul_output_mode = attributes.integer("qk_matmul_output_mode").value_or(0);
    args_.softmax_precision = attributes.integer("softmax_precision").value_or(0);
    args_.has_scale = attributes.real("scale").has_value();
    args_.scale = attributes.real("scale").value_or(0);
    args_.softcap = attributes.real("softcap").value_or(0);
    args_.left_window_size = attributes.integer("left_window_size").value_or(-1);
    args_.right_window_size = attributes.integer("right_window_size").value_or(-1);
    args_.has_window = args_.left_window_size != -1 || args_.right_window_size != -1;
    args_.kernel = forced_kernel();
  }

  void compute(const Run& run) const override {
    rapt_onnx_attention_args args = args_;
    args.q = input(run, 0);
    args.k = input(run, 1);
    args.v = input(run, 2);
    args.attn_mask = input(run, 3);
    args.past_key = input(run, 4);
    args.past_value = input(run, 5);
    args.nonpad_kv_seqlen = input(run, 6);
    make_outputs(run, args, rapt_onnx_attention_shapes,
                 {&args.y, &args.present_key, &args.present_value, &args.qk_matmul_output});
    attend(run, args, rapt_onnx_attention);
  }

 private:
  rapt_onnx_attention_args args_{};
};

}  // namespace

std::unique_ptr<Kernel> make_attention(const OrtKernelInfo* info) {
  return std::make_unique<Attention>(info);
}

}  // namespace rapt::ort
