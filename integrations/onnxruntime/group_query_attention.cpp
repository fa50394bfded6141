// com.microsoft's GroupQueryAttention.
#include "onnxruntime/attention_kernel.hpp"
#include "onnxruntime/operators.hpp"

namespace rapt::ort {
namespace {

class GroupQueryAttention final : public AttentionKernel {
 public:
  explicit GroupQueryAttention(const OrtKernelInfo* info) : AttentionKernel(info) {
    const Attributes attributes(info);
    args_.size = sizeof args_;
    args_.num_heads = attributes.integer("num_heads").value_or(0);
    args_.kv_num_heads = attributes.integer("kv_num_heads").value_or(0);
    args_.local_window_size = attributes.integer("local_window_size").value_or(-1);
    args_.do_rotary = attributes.integer("do_rotary") == 1;
    args_.rotary_interleaved = attributes.integer("rotary_interleaved") == 1;
    args_.smooth_softmax = attributes.integer("smooth_softmax") == 1;
    args_.bidirectional = attributes.integer("causal") == 0;
    args_.scale = attributes.real("scale").value_or(0);
    args_.softcap = attributes.real("softcap").value_or(0);
    const float epsilon = attributes.real("qk_norm_epsilon").value_or(0);
    args_.q_norm_epsilon = attributes.real("q_norm_epsilon").value_or(epsilon);
    args_.k_norm_epsilon = attributes.real("k_norm_epsilon").value_or(epsilon);
    args_.kernel = forced_kernel();
  }

  void compute(const Run& run) const override {
    rapt_group_query_attention_args args = args_;
    args.query = input(run, 0);
    args.key = input(run, 1);
    args.value = input(run, 2);
    args.past_key = input(run, 3);
    args.past_value = input(run, 4);
    args.seqlens_k = input(run, 5);
    args.total_sequence_length = host_integer(run.input(6), "total_sequence_length");
    args.cos_cache = input(run, 7);
    args.sin_cache = input(run, 8);
    args.position_ids = input(run, 9);
    args.attention_bias = input(run, 10);
    args.head_sink = input(run, 11);
    args.k_scale = input(run, 12);
    args.v_scale = input(run, 13);
    args.q_norm_weight = input(run, 14);
    args.k_norm_weight = input(run, 15);
    args.query_seqlens = input(run, 16);
    make_outputs(run, args, rapt_group_query_attention_shapes,
                 {&args.output, &args.present_key, &args.present_value});
    attend(run, args, rapt_group_query_attention);
  }

 private:
  rapt_group_query_attention_args args_{};
};

}  // namespace

std::unique_ptr<Kernel> make_group_query_attention(const OrtKernelInfo* info) {
  return std::make_unique<GroupQueryAttention>(info);
}

}  // namespace rapt::ort
