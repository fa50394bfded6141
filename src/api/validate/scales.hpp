// The scales that may come with a tensor argument, and the checks that they need.
#pragma once

#include "api/validate/layout.hpp"

namespace rapt::api {

bool has_quantized_type(const Tensor& tensor);

class Scales {
 public:
  // `raw` must outlive this.
  Scales(Name name, const rapt_scales& raw);

  explicit operator bool() const { return raw_->format != RAPT_UNSCALED; }
  // Whether each row has scales of its own, which are written when it is.
  [[nodiscard]] bool blocked() const { return is_mxfp8() || fp8_block() > 0; }
  [[nodiscard]] bool is_mxfp8() const { return raw_->format == RAPT_MXFP8; }
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

  // The axis that blocks run along, in a tensor of as many axes as `like`.
  [[nodiscard]] int32_t block_axis(const Tensor& like) const;

  void require_types(const Tensor& data) const;
  void require_block_types() const;
  // For scales that the call chooses.
  void require_written_type() const;
  void require_block_shape(const Tensor& data) const;
  // "fp8" scales as a view over (sequence, head). An extent of 1 broadcasts.
  [[nodiscard]] core::View view_by_head(int64_t batch, int64_t heads) const;
  // The operand whose blocks run along the last axis of these views of the data and the scales.
  [[nodiscard]] core::Operand by_blocks(const core::View& data, core::View scales) const;

  // `data`, whose shape has been checked, with these scales if there are any. `batch` counts the
  // call's sequences. If blocks may not run along tokens, `why_not_tokens` gives the reason. A q
  // comes with `kv_heads`, since its scales may be one for each of those.
  [[nodiscard]] core::Operand operand(const Tensor& data, const Layout& layout, int64_t batch,
                                      const char* why_not_tokens, int64_t kv_heads = 0) const;
  // `data` as an output of these extents, with all the checks of its type and shape.
  [[nodiscard]] core::Operand result(const Tensor& data, const Layout& layout,
                                     const Extents& extents, int64_t batch) const;

 private:
  // The n of RAPT_FP8_BLOCKS(n), or 0 for another format.
  [[nodiscard]] int32_t fp8_block() const { return raw_->format / 256; }
  [[nodiscard]] bool has_e8m0_type() const;

  Tensor tensor_;
  const rapt_scales* raw_;
};

// Checks the types of tensors, of which those with no scales share one of the four float types.
// Returns the first of those, or null.
struct MaybeScaled {
  const Tensor* data;
  const Scales* scales;  // may be null
};
const Tensor* require_one_float_type(std::initializer_list<MaybeScaled> tensors);

}  // namespace rapt::api
