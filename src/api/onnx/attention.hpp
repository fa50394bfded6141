// The meaning of ONNX's Attention.
#pragma once

#include "api/onnx/steps.hpp"

namespace rapt::api::onnx {

class Attention {
 public:
  // Checks the inputs' shapes and types, and the attributes. `args` must outlive this.
  explicit Attention(const rapt_onnx_attention_args& args);

  [[nodiscard]] rapt_device device() const { return q_.device(); }
  [[nodiscard]] rapt_onnx_shapes shapes() const;
  // Checks the outputs' shapes and types.
  void plan(Steps& steps) const;
  // All else that running needs: real memory, no overlap, and lengths that the host can read.
  void check_memory(const core::Launch& launch) const;

 private:
  void read_operands();
  void read_cache();
  void check_attributes() const;
  [[nodiscard]] std::array<Outline, 4> outlines() const;
  [[nodiscard]] core::Element working_element() const;
  [[nodiscard]] Heads gather(Steps& steps, const Tensor& past, const Heads& fresh,
                             const std::optional<Heads>& present, const core::Integers& lens) const;
  void plan_visibility(core::Problem& problem) const;
  void plan_scores(Steps& steps, const Heads& to) const;

  const rapt_onnx_attention_args& args_;
  Tensor q_, k_, v_, mask_, past_key_, past_value_, nonpad_;
  std::array<Tensor, 4> outputs_;
  Heads queries_, keys_, values_;
  int64_t past_tokens_ = 0;
  int64_t total_tokens_ = 0;
};

}  // namespace rapt::api::onnx
