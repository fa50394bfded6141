// The C++20 API of rapt's ONNX operators, over rapt/onnx.h. docs/operators.md gives their meaning.
#pragma once

#include "rapt/onnx.h"
#include "rapt/rapt.hpp"

namespace rapt::onnx {

// For a quantised cache. One of int4 has the type uint8.
inline constexpr DType int8{RAPT_INT8};

// One node's inputs, outputs and attributes.
struct Attention {
  Tensor q{}, k{}, v{}, attn_mask{}, past_key{}, past_value{}, nonpad_kv_seqlen{};
  Tensor y{}, present_key{}, present_value{}, qk_matmul_output{};
  bool is_causal = false;
  int64_t q_num_heads = 0;
  int64_t kv_num_heads = 0;
  int64_t qk_matmul_output_mode = 0;
  int64_t softmax_precision = 0;
  std::optional<double> scale{};
  double softcap = 0;
  int64_t left_window_size = -1;
  int64_t right_window_size = -1;
  const char* kernel = nullptr;
};

struct GroupQueryAttention {
  Tensor query{}, key{}, value{}, past_key{}, past_value{}, seqlens_k{};
  Tensor cos_cache{}, sin_cache{}, position_ids{}, attention_bias{}, head_sink{}, query_seqlens{};
  Tensor output{}, present_key{}, present_value{};
  int64_t total_sequence_length = 0;
  int64_t num_heads = 0;
  int64_t kv_num_heads = 0;
  int64_t local_window_size = -1;
  bool do_rotary = false;
  bool rotary_interleaved = false;
  bool smooth_softmax = false;
  bool causal = true;
  double scale = 0;  // 0 for 1 / sqrt(head size)
  double softcap = 0;
  const char* kernel = nullptr;
  Tensor k_scale{}, v_scale{}, q_norm_weight{}, k_norm_weight{};
  double q_norm_epsilon = 1e-6;
  double k_norm_epsilon = 1e-6;
};

struct MultiHeadAttention {
  Tensor query{}, key{}, value{}, bias{}, key_padding_mask{}, attention_bias{};
  Tensor past_key{}, past_value{};
  Tensor output{}, present_key{}, present_value{};
  int64_t num_heads = 0;
  bool unidirectional = false;
  double mask_filter_value = -10000;
  std::optional<int64_t> past_sequence_length{};
  double scale = 0;  // 0 for 1 / sqrt(head size)
  const char* kernel = nullptr;
};

struct PagedAttention {
  Tensor query{}, key{}, value{}, key_cache{}, value_cache{};
  Tensor cumulative_sequence_length{}, past_seqlens{}, block_table{}, cos_cache{}, sin_cache{};
  Tensor slot_mapping{}, head_sink{}, q_norm_weight{}, k_norm_weight{}, k_scale{}, v_scale{};
  Tensor output{};  // the caches are updated in place
  int64_t num_heads = 0;
  int64_t kv_num_heads = 0;
  int64_t local_window_size = -1;
  bool do_rotary = false;
  bool rotary_interleaved = false;
  int64_t rotary_offset = 0;
  bool is_causal = true;
  bool latent = false;
  int64_t v_head_size = 0;
  double scale = 0;  // 0 for 1 / sqrt(head size)
  double softcap = 0;
  double qk_norm_epsilon = 1e-6;
  const char* kernel = nullptr;
};

namespace detail {

template <class Args>
struct Calls {
  Args args;
  rapt_status (*shapes)(const Args*, rapt_onnx_shapes*);
  rapt_status (*explain)(const Args*, const rapt_context*, rapt_explanation*);
  rapt_status (*run)(const Args*, const rapt_context*, const char**);
};

inline Calls<rapt_onnx_attention_args> calls_of(const Attention& node) {
  rapt_onnx_attention_args args{};
  args.size = sizeof args;
  args.q = node.q.descriptor();
  args.k = node.k.descriptor();
  args.v = node.v.descriptor();
  args.attn_mask = node.attn_mask.descriptor();
  args.past_key = node.past_key.descriptor();
  args.past_value = node.past_value.descriptor();
  args.nonpad_kv_seqlen = node.nonpad_kv_seqlen.descriptor();
  args.y = node.y.descriptor();
  args.present_key = node.present_key.descriptor();
  args.present_value = node.present_value.descriptor();
  args.qk_matmul_output = node.qk_matmul_output.descriptor();
  args.q_num_heads = node.q_num_heads;
  args.kv_num_heads = node.kv_num_heads;
  args.qk_matmul_output_mode = node.qk_matmul_output_mode;
  args.softmax_precision = node.softmax_precision;
  args.softcap = node.softcap;
  args.left_window_size = node.left_window_size;
  args.right_window_size = node.right_window_size;
  args.kernel = node.kernel;
  args.is_causal = node.is_causal ? 1 : 0;
  args.has_window = 1;
  args.has_scale = node.scale ? 1 : 0;
  args.scale = node.scale.value_or(0);
  return {args, rapt_onnx_attention_shapes, rapt_onnx_attention_explain, rapt_onnx_attention};
}

inline Calls<rapt_group_query_attention_args> calls_of(const GroupQueryAttention& node) {
  rapt_group_query_attention_args args{};
  args.size = sizeof args;
  args.query = node.query.descriptor();
  args.key = node.key.descriptor();
  args.value = node.value.descriptor();
  args.past_key = node.past_key.descriptor();
  args.past_value = node.past_value.descriptor();
  args.seqlens_k = node.seqlens_k.descriptor();
  args.cos_cache = node.cos_cache.descriptor();
  args.sin_cache = node.sin_cache.descriptor();
  args.position_ids = node.position_ids.descriptor();
  args.attention_bias = node.attention_bias.descriptor();
  args.head_sink = node.head_sink.descriptor();
  args.query_seqlens = node.query_seqlens.descriptor();
  args.output = node.output.descriptor();
  args.present_key = node.present_key.descriptor();
  args.present_value = node.present_value.descriptor();
  args.k_scale = node.k_scale.descriptor();
  args.v_scale = node.v_scale.descriptor();
  args.q_norm_weight = node.q_norm_weight.descriptor();
  args.k_norm_weight = node.k_norm_weight.descriptor();
  args.q_norm_epsilon = node.q_norm_epsilon;
  args.k_norm_epsilon = node.k_norm_epsilon;
  args.total_sequence_length = node.total_sequence_length;
  args.num_heads = node.num_heads;
  args.kv_num_heads = node.kv_num_heads;
  args.local_window_size = node.local_window_size;
  args.scale = node.scale;
  args.softcap = node.softcap;
  args.kernel = node.kernel;
  args.do_rotary = node.do_rotary ? 1 : 0;
  args.rotary_interleaved = node.rotary_interleaved ? 1 : 0;
  args.smooth_softmax = node.smooth_softmax ? 1 : 0;
  args.bidirectional = node.causal ? 0 : 1;
  return {args, rapt_group_query_attention_shapes, rapt_group_query_attention_explain,
          rapt_group_query_attention};
}

inline Calls<rapt_multi_head_attention_args> calls_of(const MultiHeadAttention& node) {
  rapt_multi_head_attention_args args{};
  args.size = sizeof args;
  args.query = node.query.descriptor();
  args.key = node.key.descriptor();
  args.value = node.value.descriptor();
  args.bias = node.bias.descriptor();
  args.key_padding_mask = node.key_padding_mask.descriptor();
  args.attention_bias = node.attention_bias.descriptor();
  args.past_key = node.past_key.descriptor();
  args.past_value = node.past_value.descriptor();
  args.output = node.output.descriptor();
  args.present_key = node.present_key.descriptor();
  args.present_value = node.present_value.descriptor();
  args.num_heads = node.num_heads;
  args.mask_filter_value = node.mask_filter_value;
  args.scale = node.scale;
  args.kernel = node.kernel;
  args.unidirectional = node.unidirectional ? 1 : 0;
  args.has_mask_filter_value = 1;
  args.has_past_sequence_length = node.past_sequence_length ? 1 : 0;
  args.past_sequence_length = node.past_sequence_length.value_or(0);
  return {args, rapt_multi_head_attention_shapes, rapt_multi_head_attention_explain,
          rapt_multi_head_attention};
}

inline Calls<rapt_paged_attention_args> calls_of(const PagedAttention& node) {
  rapt_paged_attention_args args{};
  args.size = sizeof args;
  args.query = node.query.descriptor();
  args.key = node.key.descriptor();
  args.value = node.value.descriptor();
  args.key_cache = node.key_cache.descriptor();
  args.value_cache = node.value_cache.descriptor();
  args.cumulative_sequence_length = node.cumulative_sequence_length.descriptor();
  args.past_seqlens = node.past_seqlens.descriptor();
  args.block_table = node.block_table.descriptor();
  args.cos_cache = node.cos_cache.descriptor();
  args.sin_cache = node.sin_cache.descriptor();
  args.slot_mapping = node.slot_mapping.descriptor();
  args.head_sink = node.head_sink.descriptor();
  args.q_norm_weight = node.q_norm_weight.descriptor();
  args.k_norm_weight = node.k_norm_weight.descriptor();
  args.k_scale = node.k_scale.descriptor();
  args.v_scale = node.v_scale.descriptor();
  args.output = node.output.descriptor();
  args.num_heads = node.num_heads;
  args.kv_num_heads = node.kv_num_heads;
  args.local_window_size = node.local_window_size;
  args.rotary_offset = node.rotary_offset;
  args.v_head_size = node.v_head_size;
  args.scale = node.scale;
  args.softcap = node.softcap;
  args.qk_norm_epsilon = node.qk_norm_epsilon;
  args.kernel = node.kernel;
  args.do_rotary = node.do_rotary ? 1 : 0;
  args.rotary_interleaved = node.rotary_interleaved ? 1 : 0;
  args.bidirectional = node.is_causal ? 0 : 1;
  args.latent = node.latent ? 1 : 0;
  return {args, rapt_paged_attention_shapes, rapt_paged_attention_explain, rapt_paged_attention};
}

}  // namespace detail

// The shape of each of the operator's outputs, in their order.
template <class Node>
std::vector<Extents> output_shapes(const Node& node) {
  const auto calls = detail::calls_of(node);
  rapt_onnx_shapes shapes{};
  shapes.size = sizeof shapes;
  rapt::detail::check(calls.shapes(&calls.args, &shapes));
  std::vector<Extents> extents;
  for (const rapt_onnx_shape& output : shapes.outputs) {
    if (output.dtype != RAPT_ABSENT)
      extents.emplace_back(std::span(output.shape, static_cast<size_t>(output.ndim)));
  }
  return extents;
}

template <class Node>
Explanation explain(const Node& node, const Context& context = {}) {
  const auto calls = detail::calls_of(node);
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  rapt::detail::check(calls.explain(&calls.args, &context, &explanation));
  return {explanation.kernel, explanation.workspace_bytes, explanation.declined};
}

// Writes the outputs that are given, and returns the name of the attention kernel that ran.
template <class Node>
std::string_view run(const Node& node, const Context& context = {}) {
  const auto calls = detail::calls_of(node);
  const char* kernel = nullptr;
  rapt::detail::check(calls.run(&calls.args, &context, &kernel));
  return kernel;
}

}  // namespace rapt::onnx
