#include "onnxruntime/operators.hpp"

#include <algorithm>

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
       .inputs = {like_query, like_query, like_query, like_query, like_query, int32, int32,
                  like_query, like_query, int64, like_query, like_query, not_served, not_served,
                  not_served, not_served, int32},
       .outputs = {like_query, like_query, like_query},
       // The epsilons count only with the norm weights, which are not served.
       .attributes = {"causal", "do_rotary", "k_norm_epsilon", "kv_num_heads", "local_window_size",
                      "num_heads", "q_norm_epsilon", "qk_norm_epsilon", "rotary_interleaved",
                      "scale", "smooth_softmax", "softcap"},
       .host_input = 6},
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
    if (op.domain == domain && op.name == name) return &op;
  }
  return nullptr;
}

std::string why_not_served(const Operator& op, const Usage& usage) {
  for (size_t i = 0; i < 64; ++i) {
    const bool has_input = (usage.inputs >> i & 1) != 0;
    const bool has_output = (usage.outputs >> i & 1) != 0;
    if (has_input && (i >= op.inputs.size() || op.inputs[i] == TypeRule::not_served))
      return "it has input " + std::to_string(i);
    if (has_output && i >= op.outputs.size()) return "it has output " + std::to_string(i);
  }
  for (const std::string_view name : usage.attributes) {
    if (std::ranges::find(op.attributes, name) == op.attributes.end())
      return "it sets " + std::string(name);
  }
  return "";
}

}  // namespace rapt::ort
