// The meaning of com.microsoft's MultiHeadAttention.
#pragma once

#include "api/onnx/padding_mask.hpp"
#include "api/validate/footprint.hpp"
#include "api/validate/options.hpp"

namespace rapt::api::onnx {

// Has the members of Attention, with their meanings.
class MultiHeadAttention {
 public:
  explicit MultiHeadAttention(const rapt_multi_head_attention_args& args);
  MultiHeadAttention(const MultiHeadAttention&) = delete;
  MultiHeadAttention& operator=(const MultiHeadAttention&) = delete;

  [[nodiscard]] rapt_device device() const { return query_.device(); }
  [[nodiscard]] Footprint footprint() const { return {query_, inputs_, results_}; }
  [[nodiscard]] bool lengths_have_memory() const { return mask_.has_memory(); }
  [[nodiscard]] rapt_onnx_shapes shapes() const;
  void plan(Steps& steps) const;
  void check_memory(const core::Launch& launch) const;

 private:
  void read_operands();
  void read_cache();
  void read_scores();
  [[nodiscard]] PaddingMask padding() const;
  [[nodiscard]] bool biases_values() const { return bias_ && key_.rank() == query_.rank(); }
  // A bias on every key adds the same to each score of a row, which the softmax cannot see.
  [[nodiscard]] bool biases_keys() const {
    return biases_values() && (present_key_ || past_tokens_ > 0);
  }
  [[nodiscard]] std::array<OutputSpec, 3> output_specs() const;
  [[nodiscard]] Heads gather(Steps& steps, const Tensor& past, const Heads& fresh,
                             const Tensor& present, const OutputSpec& spec, bool biased) const;

  const rapt_multi_head_attention_args& args_;
  Tensor query_, key_, value_, bias_, mask_, attention_bias_, past_key_, past_value_;
  Tensor output_, present_key_, present_value_;
  std::array<const Tensor*, 8> inputs_{&query_,
                                       &key_,
                                       &value_,
                                       &bias_,
                                       &mask_,
                                       &attention_bias_,
                                       unless_in_place(past_key_, present_key_, query_),
                                       unless_in_place(past_value_, present_value_, query_)};
  std::array<const Tensor*, 3> results_{&output_, &present_key_, &present_value_};
  ScoreFactors factors_;
  Heads queries_, keys_, values_;
  int64_t past_tokens_ = 0;
  int64_t total_tokens_ = 0;
  int64_t capacity_ = 0;  // of a present
};

}  // namespace rapt::api::onnx
