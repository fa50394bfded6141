// com.microsoft's PagedAttention.
#include "onnxruntime/attention_kernel.hpp"
#include "onnxruntime/operators.hpp"

namespace rapt::ort {
namespace {

class PagedAttention final : public AttentionKernel {
 public:
  explicit PagedAttention(const OrtKernelInfo* info) : AttentionKernel(info) {
    const Attributes attributes(info);
    args_.size = sizeof args_;
    args_.num_heads = attributes.integer("num_heads").value_or(0);
    args_.kv_num_heads = attributes.integer("kv_num_heads").value_or(0);
    args_.local_window_size = attributes.integer("local_window_size").value_or(-1);
    args_.do_rotary = attributes.integer("do_rotary") == 1;
    args_.rotary_interleaved = attributes.integer("rotary_interleaved") == 1;
    args_.rotary_offset = attributes.integer("rotary_offset").value_or(0);
    args_.bidirectional = attributes.integer("is_causal") == 0;
    args_.latent = attributes.text("kv_cache_layout") == "LATENT";
    args_.v_head_size = attributes.integer("v_head_size").value_or(0);
    args_.scale = attributes.real("scale").value_or(0);
    args_.softcap = attributes.real("softcap").value_or(0);
    args_.qk_norm_epsilon = attributes.real("qk_norm_epsilon").value_or(0);
    args_.kernel = forced_kernel();
  }

  void compute(const Run& run) const override {
    rapt_paged_attention_args args = args_;
    args.query = input(run, 0);
    args.key = input(run, 1);
    args.value = input(run, 2);
    args.key_cache = input(run, 3);
    args.value_cache = input(run, 4);
    args.cumulative_sequence_length = input(run, 5);
    args.past_seqlens = input(run, 6);
    args.block_table = input(run, 7);
    args.cos_cache = input(run, 8);
    args.sin_cache = input(run, 9);
    args.slot_mapping = input(run, 10);
    args.head_sink = input(run, 11);
    args.q_norm_weight = input(run, 12);
    args.k_norm_weight = input(run, 13);
    args.k_scale = input(run, 14);
    args.v_scale = input(run, 15);
    make_outputs(run, args, rapt_paged_attention_shapes, {&args.output});
    attend(run, args, rapt_paged_attention);
    // The other outputs are meant to be the caches' own memory.
    for (const size_t index : {0, 1}) {
      if (const Tensor cache = run.input(3 + index); cache.present())
        copy_unless_same(run, cache, run.output(1 + index, cache.shape));
    }
  }

 private:
  rapt_paged_attention_args args_{};
};

}  // namespace

std::unique_ptr<Kernel> make_paged_attention(const OrtKernelInfo* info) {
  return std::make_unique<PagedAttention>(info);
}

}  // namespace rapt::ort
