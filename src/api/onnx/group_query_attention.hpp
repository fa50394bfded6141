// The meaning of com.microsoft's GroupQueryAttention.
#pragma once

#include "api/onnx/qk_norm.hpp"
#include "api/onnx/scaled_cache.hpp"
#include "api/validate/footprint.hpp"
#include "api/validate/options.hpp"

namespace rapt::api::onnx {

// Has the members of Attention, with their meanings.
class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(const rapt_group_query_attention_args& args);
  GroupQueryAttention(const GroupQueryAttention&) = delete;
  GroupQueryAttention& operator=(const GroupQueryAttention&) = delete;

  [[nodiscard]] rapt_device device() const { return query_.device(); }
  [[nodiscard]] Footprint footprint() const { return {query_, inputs_, results_}; }
  [[nodiscard]] static bool lengths_have_memory() { return false; }
  [[nodiscard]] rapt_onnx_shapes shapes() const;
  void plan(Steps& steps) const;
  void check_memory(const core::Launch& launch) const;

 private:
  void read_operands();
  void read_cache();
  void read_lengths();
  void read_rotary();
  void read_scores();
  void check_values(const core::Launch& launch) const;
  [[nodiscard]] QkNorm norm() const;
  [[nodiscard]] OutputSpec output_spec() const;
  [[nodiscard]] OutputSpec cache_spec() const;
  [[nodiscard]] Heads plan_cache(Steps& steps, const Tensor& past, const Tensor& present) const;
  void plan_quantized(Steps& steps, core::RotaryAppend& step, const Heads& k, const Heads& v) const;

  const rapt_group_query_attention_args& args_;
  Tensor query_, key_, value_, past_key_, past_value_, seqlens_k_, cos_cache_, sin_cache_;
  Tensor position_ids_, attention_bias_, head_sink_, query_seqlens_;
  Tensor k_scale_, v_scale_, q_norm_weight_, k_norm_weight_;
  Tensor output_, present_key_, present_value_;
  std::array<const Tensor*, 16> inputs_{&query_,
                                        &key_,
                                        &value_,
                                        unless_in_place(past_key_, present_key_, query_),
                                        unless_in_place(past_value_, present_value_, query_),
                                        &seqlens_k_,
                                        &cos_cache_,
                                        &sin_cache_,
                                        &position_ids_,
                                        &attention_bias_,
                                        &head_sink_,
                                        &query_seqlens_,
                                        &k_scale_,
                                        &v_scale_,
                                        &q_norm_weight_,
                                        &k_norm_weight_};
  std::array<const Tensor*, 3> results_{&output_, &present_key_, &present_value_};
  ScoreFactors factors_;
  CacheFormats formats_;
  Heads queries_, keys_, values_;
  int64_t past_tokens_ = 0;
  core::RotaryAppend step_;  // all but the places that it writes
};

}  // namespace rapt::api::onnx
