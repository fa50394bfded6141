// The meaning of ONNX's Attention.
#pragma once

#include "api/onnx/steps.hpp"
#include "api/validate/footprint.hpp"
#include "api/validate/options.hpp"
#include "api/validate/window.hpp"

namespace rapt::api::onnx {

class Attention {
 public:
  // Checks the inputs' shapes and types, and the attributes. `args` must outlive this.
  explicit Attention(const rapt_onnx_attention_args& args);
  Attention(const Attention&) = delete;
  Attention& operator=(const Attention&) = delete;

  [[nodiscard]] rapt_device device() const { return q_.device(); }
  [[nodiscard]] Footprint footprint() const { return {q_, inputs_, results_}; }
  // Whether the problem's lengths are in memory before any step has run.
  [[nodiscard]] bool lengths_have_memory() const { return nonpad_.has_memory(); }
  [[nodiscard]] rapt_onnx_shapes shapes() const;
  // Checks the outputs' shapes and types.
  void plan(Steps& steps) const;
  // All else that running needs: usable tensors, and lengths that the host can read.
  void check_memory(const core::Launch& launch) const;

 private:
  void read_operands();
  void read_cache();
  void read_attributes();
  [[nodiscard]] std::array<OutputSpec, 4> output_specs() const;
  [[nodiscard]] core::Element working_element() const;
  [[nodiscard]] Heads gather(Steps& steps, const Tensor& past, const Heads& fresh,
                             const std::optional<Heads>& present, const core::Integers& lens) const;
  void plan_visibility(core::Problem& problem) const;
  void plan_scores(Steps& steps, const Heads& to) const;

  const rapt_onnx_attention_args& args_;
  Tensor q_, k_, v_, mask_, past_key_, past_value_, nonpad_;
  std::array<Tensor, 4> outputs_;
  std::array<const Tensor*, 7> inputs_{&q_, &k_, &v_, &mask_, &past_key_, &past_value_, &nonpad_};
  std::array<const Tensor*, 4> results_{&outputs_[0], &outputs_[1], &outputs_[2], &outputs_[3]};
  ScoreFactors factors_;
  Window window_;
  Heads queries_, keys_, values_;
  int64_t past_tokens_ = 0;
  int64_t total_tokens_ = 0;
};

}  // namespace rapt::api::onnx
