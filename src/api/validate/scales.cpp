#include "api/validate/scales.hpp"

#include "api/validate/formats.hpp"
#include "core/formats/float8.hpp"

namespace rapt::api {

bool has_quantized_type(const Tensor& tensor) {
  return is_of_kind(tensor.dtype(), core::FormatKind::quantized);
}

Scales::Scales(Name name, const rapt_scales& raw) : tensor_(name, raw.tensor), raw_(&raw) {
  if (raw.format == RAPT_FP8_BLOCKS(fp8_block())) {
    if (fp8_block() < 1 || fp8_block() > RAPT_MAX_HEAD_SIZE)
      bad_value(name, " has a block of ", fp8_block(), "; it needs 1 to ", RAPT_MAX_HEAD_SIZE);
    if (raw.axes_after_blocks != 0)
      bad_value(name, " has blocks along another axis; \"fp8\" needs them along the last");
  } else if (raw.format != RAPT_UNSCALED && raw.format != RAPT_FP8 && raw.format != RAPT_MXFP8) {
    bad_value(name, " has format ", raw.format,
              "; it needs RAPT_FP8, RAPT_MXFP8 or RAPT_FP8_BLOCKS(n)");
  }
  *this ? tensor_.require_given() : tensor_.require_absent("unless it has a format");
}

int32_t Scales::block_axis(const Tensor& like) const {
  if (like.rank() < 1 || like.rank() > kMaxRank)
    bad_value(like.has_shape(), "; it needs 1 to ", kMaxRank, " axes");
  if (raw_->axes_after_blocks < 0 || raw_->axes_after_blocks >= like.rank())
    bad_value(like.has_shape(), "; it needs a block_axis that is one of its axes");
  return like.rank() - 1 - raw_->axes_after_blocks;
}

void Scales::require_types(const Tensor& data) const {
  if (!has_quantized_type(data))
    bad_type(data.name(), " has scales, and data of type ", TypeName{data.dtype()}, "; it needs ",
             names_of(core::FormatKind::quantized).c_str());
  blocked() ? require_block_types() : tensor_.require_float(", for \"fp8\"");
}

bool Scales::has_e8m0_type() const {
  return tensor_.dtype() == RAPT_FLOAT8_E8M0 || tensor_.dtype() == RAPT_UINT8;
}

void Scales::require_block_types() const {
  if (has_e8m0_type()) return;
  is_mxfp8() ? tensor_.require_type(RAPT_UINT8, ", an E8M0 byte for each block of \"mxfp8\"")
             : tensor_.require_float(", or E8M0 bytes, for blocks of \"fp8\"");
}

void Scales::require_written_type() const {
  if (has_e8m0_type()) return;
  tensor_.require_type(RAPT_FLOAT32, blocked() ? " or E8M0 bytes, to get the scales of \"fp8\""
                                               : ", to get the scales of \"fp8\"");
}

void Scales::require_block_shape(const Tensor& data) const {
  const int32_t along = block_axis(data);
  Shape shape = data.shape();
  const int32_t block = is_mxfp8() ? core::block_of(data.element()) : fp8_block();
  shape.extents[along] = core::ceil_div<int64_t>(shape.extents[along], block);
  if (!tensor_.is_shaped(shape))
    bad_value(tensor_.has_shape(), "; it needs one for each ", block,
              is_mxfp8() ? " elements along block_axis = " : " elements of a row = ", shape);
}

core::View Scales::view_by_head(int64_t batch, int64_t heads) const {
  const int32_t rank = tensor_.rank();
  const auto fits = [&](int32_t axis, int64_t extent) {
    return tensor_.extent(axis) == extent || tensor_.extent(axis) == 1;
  };
  if (rank > 2 || (rank > 0 && !fits(rank - 1, heads)) || (rank == 2 && !fits(0, batch)))
    bad_value(tensor_.has_shape(), "; it needs (), (H,) = ", Shape{1, {heads}},
              " or (B, H) = ", Shape{2, {batch, heads}});
  return {.data = tensor_.data(),
          .outer_stride = rank == 2 ? tensor_.stride(0) : 0,
          .head_stride = rank > 0 ? tensor_.stride(rank - 1) : 0,
          .element = tensor_.element()};
}

core::Operand Scales::by_blocks(const core::View& data, core::View scales) const {
  if (is_mxfp8()) {
    scales.element = core::block_scale_format(data.element);
    return {data, scales, core::Scaling::blocks_of_dims};
  }
  if (has_e8m0_type()) scales.element = core::Element::e8m0;
  return {data, scales, core::Scaling::fp8_blocks, static_cast<uint16_t>(fp8_block())};
}

core::Operand Scales::operand(const Tensor& data, const Layout& layout, int64_t batch,
                              const char* why_not_tokens, int64_t kv_heads) const {
  const core::View view = layout.view_of(data);
  if (!*this) return {view, {}, core::Scaling::none};
  if (!blocked()) {
    const int64_t heads = data.extent(layout.head_axis);
    const int32_t rank = tensor_.rank();
    if (kv_heads > 1 && (heads > kv_heads || heads == 0) && rank > 0 &&
        tensor_.extent(rank - 1) == kv_heads)
      return {view, view_by_head(batch, kv_heads), core::Scaling::per_head, 0,
              static_cast<int32_t>(heads / kv_heads)};
    return {view, view_by_head(batch, heads), core::Scaling::per_head};
  }

  const int32_t axis = block_axis(data);
  const bool along_dims = axis == layout.rank - 1;
  if (!along_dims && why_not_tokens != nullptr)
    bad_value(data.name(), " has block_axis ", axis, "; it needs blocks along its last axis",
              why_not_tokens);
  if (!along_dims && axis != layout.token_axis)
    bad_value(data.name(), " has block_axis ", axis, "; it needs blocks along its last axis, or ",
              "along its tokens, axis ", layout.token_axis, " of ", layout.axes);
  require_block_shape(data);
  core::Operand operand = by_blocks(view, layout.view_of(tensor_));
  if (!along_dims) operand.scaling = core::Scaling::blocks_of_tokens;
  return operand;
}

core::Operand Scales::result(const Tensor& data, const Layout& layout, const Extents& extents,
                             int64_t batch) const {
  data.require_given(" with its scales");
  require_one_float_type({{&data, this}});
  if (blocked()) require_written_type();
  layout.require(data, extents);
  return operand(data, layout, batch, ": the rows of a result are finished one by one");
}

const Tensor* require_one_float_type(std::initializer_list<MaybeScaled> tensors) {
  const Tensor* first = nullptr;
  for (const auto& [data, scales] : tensors) {
    if (scales != nullptr && *scales) {
      scales->require_types(*data);
      continue;
    }
    const char* or_scales =
        scales != nullptr && has_quantized_type(*data) ? ", or scales as a Quantized" : "";
    if (first == nullptr) {
      data->require_float(or_scales);
      first = data;
    } else {
      data->require_type_of(*first, or_scales);
    }
  }
  return first;
}

}  // namespace rapt::api
