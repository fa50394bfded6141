#include "onnxruntime/operators.hpp"

namespace rapt::ort {

const std::vector<Operator>& operators() {
  using enum TypeRule;
  static const std::vector<Operator> table = {
      {.domain = "",
       .name = "Attention",
       .first_version = 23,
       .last_version = 25,
       .make = make_attention,
       .inputs = {like_query, like_query, like_value, any, like_query, like_value, int64},
       .outputs = {like_query, like_query, like_value, like_query},
       .attributes = {"is_causal", "kv_num_heads", "left_window_size", "q_num_heads",
                      "qk_matmul_output_mode", "right_window_size", "scale", "softcap",
                      "softmax_precision"}},
      {.domain = "com.microsoft",
       .name = "GroupQueryAttention",
       .first_version = 1,
       .last_version = 1,
       .make = make_group_query_attention,
       .inputs = {like_query, like_query, like_query, like_cache, like_cache, int32, int32,
                  like_query, like_query, int64, like_query, like_query, float32, float32,
                  like_query, like_query, int32},
       .outputs = {like_query, like_cache, like_cache},
       .attributes = {"causal", "do_rotary", "k_norm_epsilon", "k_quant_type=PER_CHANNEL",
                      "k_quant_type=PER_TENSOR", "kv_cache_bit_width=4", "kv_cache_bit_width=8",
                      "kv_num_heads", "local_window_size", "num_heads", "q_norm_epsilon",
                      "qk_norm_epsilon", "rotary_interleaved", "scale", "smooth_softmax", "softcap",
                      "v_quant_type=PER_CHANNEL", "v_quant_type=PER_TENSOR"},
       .host_input = 6},
      {.domain = "com.microsoft",
       .name = "MultiHeadAttention",
       .first_version = 1,
       .last_version = 1,
       .make = make_multi_head_attention,
       .inputs = {like_query, like_query, like_query, like_query, int32, like_query, like_query,
                  like_query, int32},
       .outputs = {like_query, like_query, like_query},
       .attributes = {"mask_filter_value", "num_heads", "scale", "unidirectional"},
       .host_input = 8},
      {.domain = "com.microsoft",
       .name = "PagedAttention",
       .first_version = 1,
       .last_version = 1,
       .make = make_paged_attention,
       .inputs = {like_query, like_query, like_query, like_cache, like_cache, int32, int32, int32,
                  like_query, like_query, int32, like_query, like_query, like_query, float32,
                  float32, int32},
       .outputs = {like_query, like_cache, like_cache},
       .attributes = {"do_rotary",
                      "is_causal",
                      "k_cache_dtype=bfloat16",
                      "k_cache_dtype=float16",
                      "k_cache_dtype=float8e4m3fn",
                      "k_cache_dtype=int4",
                      "k_cache_dtype=int8",
                      "k_quant_type=PER_CHANNEL",
                      "k_quant_type=PER_TENSOR",
                      "kv_cache_layout=LATENT",
                      "kv_cache_layout=SEPARATE",
                      "kv_num_heads",
                      "local_window_size",
                      "num_heads",
                      "qk_norm_epsilon",
                      "rotary_interleaved",
                      "rotary_offset",
                      "scale",
                      "softcap",
                      "v_cache_dtype=bfloat16",
                      "v_cache_dtype=float16",
                      "v_cache_dtype=float8e4m3fn",
                      "v_cache_dtype=int4",
                      "v_cache_dtype=int8",
                      "v_head_size",
                      "v_quant_type=PER_CHANNEL",
                      "v_quant_type=PER_TENSOR"},
       .host_input = 16},
      {.domain = kDomain,
       .name = "ProjectedAttention",
       .first_version = 1,
       .last_version = 1,
       .make = make_projected_attention,
       .inputs = {like_query, like_query, int32, like_query, like_query, int32},
       .outputs = {like_query, like_query},
       // The rotary size counts only with do_rotary, which is not served.
       .attributes = {"mask_filter_value", "num_heads", "past_present_share_buffer",
                      "qkv_hidden_sizes", "rotary_embedding_dim", "scale", "unidirectional"},
       .host_input = 5},
      {.domain = kDomain,
       .name = "ScaledDotProductAttention",
       .first_version = 1,
       .last_version = 1,
       .make = make_scaled_dot_product,
       .inputs = {like_query, like_query, like_query, any, like_query, like_query},
       .outputs = {like_query, like_query, like_query},
       .attributes = {"k_axes", "q_axes", "repeats", "scale", "softcap", "v_axes", "y_axes"}},
      {.domain = "",
       .name = "TensorScatter",
       .first_version = 24,
       .last_version = 24,
       .make = make_tensor_scatter,
       .inputs = {any, any, int64},
       .outputs = {any},
       .attributes = {"axis", "mode"},
       .may_run_in_place = true},
  };
  return table;
}

const std::vector<Operator>& copy_operators() {
  static const std::vector<Operator> table = {
      {.domain = "",
       .name = "MemcpyFromHost",
       .first_version = 1,
       .last_version = 1,
       .make = make_copy,
       .host_input = 0},
      {.domain = "",
       .name = "MemcpyToHost",
       .first_version = 1,
       .last_version = 1,
       .make = make_copy,
       .host_output = 0},
  };
  return table;
}

const Operator* find_operator(std::string_view domain, std::string_view name) {
  if (domain == "ai.onnx") domain = "";
  for (const Operator& op : operators()) {
    if ((op.domain == domain || domain == kDomain) && op.name == name) return &op;
  }
  return nullptr;
}

}  // namespace rapt::ort
