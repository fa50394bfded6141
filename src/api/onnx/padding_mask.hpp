// The key_padding_mask of MultiHeadAttention, and the mask_index of com.microsoft's Attention.
#pragma once

#include "api/onnx/steps.hpp"

namespace rapt::api::onnx {

struct PaddingMask {
  static constexpr double kHides =
      -10000;  // the default bias of padding, which leaves it no weight

  const Tensor& mask;
  Extents queries;
  int64_t keys;
  double of_padding;

  void check() const;
  // Gives the problem its lengths or its mask. `bias` may be absent too.
  void plan(Steps& steps, const Tensor& bias) const;
  void check_values(const core::Launch& launch) const;

 private:
  [[nodiscard]] bool says_nothing() const;
  [[nodiscard]] bool gives_lengths() const { return mask.rank() == 1 && of_padding <= kHides; }
  [[nodiscard]] core::Integers starts_in(core::Integers ends) const;
  [[nodiscard]] core::View flag_strides() const;
};

}  // namespace rapt::api::onnx
