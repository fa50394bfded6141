// The meaning of com.microsoft's GroupQueryAttention.
#pragma once

#include "api/onnx/steps.hpp"

namespace rapt::api::onnx {

// Has the members of Attention, with their meanings.
class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(const rapt_group_query_attention_args& args);

  [[nodiscard]] rapt_device device() const { return query_.device(); }
  [[nodiscard]] rapt_onnx_shapes shapes() const;
  void plan(Steps& steps) const;
  void check_memory(const core::Launch& launch) const;

 private:
  void read_operands();
  void read_cache();
  void read_lengths();
  void read_rotary();
  void check_scores() const;
  void check_values(const core::Launch& launch) const;
  [[nodiscard]] Outline output_outline() const;
  [[nodiscard]] Outline cache_outline() const;
  [[nodiscard]] Heads plan_cache(Steps& steps, const Tensor& past, const Tensor& present) const;
  [[nodiscard]] bool is_first_prompt() const;

  const rapt_group_query_attention_args& args_;
  Tensor query_, key_, value_, past_key_, past_value_, seqlens_k_, cos_cache_, sin_cache_;
  Tensor position_ids_, attention_bias_, head_sink_, query_seqlens_;
  Tensor output_, present_key_, present_value_;
  Heads queries_, keys_, values_;
  int64_t past_tokens_ = 0;
  core::RotaryAppend step_;  // all but the places that it writes
};

}  // namespace rapt::api::onnx
