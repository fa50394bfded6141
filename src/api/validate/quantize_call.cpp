#include "api/validate/quantize_call.hpp"

#include <algorithm>

#include "api/dispatch/execution.hpp"
#include "api/validate/scales.hpp"
#include "api/validate/sizes.hpp"
#include "cpu/ops/quantize.hpp"
#include "cuda/ops/quantize.hpp"

namespace rapt::api {
namespace {

// The tensor's axis for each of a View's four. A negative one is an added axis of one element.
using AxisOrder = std::array<int32_t, kMaxRank>;

AxisOrder as_stored(int32_t rank) { return {rank - 4, rank - 3, rank - 2, rank - 1}; }

AxisOrder with_axis_last(int32_t rank, int32_t axis) {
  AxisOrder order = as_stored(rank);
  auto* moved = order.begin() + (axis + kMaxRank - rank);
  std::rotate(moved, moved + 1, order.end());
  return order;
}

AxisOrder by_head(const Layout& layout) {
  return {layout.packed() ? -1 : 0, layout.head_axis, layout.token_axis, layout.rank - 1};
}

core::View view_in(const AxisOrder& order, const Tensor& tensor) {
  const auto stride = [&](int place) { return order[place] < 0 ? 0 : tensor.stride(order[place]); };
  return {tensor.data(), stride(0), stride(1), stride(2), stride(3), tensor.element()};
}

Extents extents_in(const AxisOrder& order, const Tensor& tensor) {
  const auto extent = [&](int place) { return order[place] < 0 ? 1 : tensor.extent(order[place]); };
  return {extent(0), extent(1), extent(2), extent(3)};
}

// A bad argument is reported before the results that would have been shaped after it.
core::Conversion read_conversion(const rapt_quantize_args& args, const Tensor& values,
                                 const Tensor& data, const Scales& scales, bool quantizing) {
  const Layout& layout = layout_named(args.layout);
  const Tensor& source = quantizing ? values : data;
  source.require_given();
  if (source.rank() > kMaxRank) bad_value(source.has_shape(), "; it needs at most 4 axes");
  if (quantizing) values.require_float();
  scales.tensor().require_given();
  data.require_given();
  scales.require_types(data);
  if (quantizing) scales.require_written_type();
  values.require_given();
  values.require_float();
  const Shape shape = source.shape();
  (quantizing ? data : values).require_shape(shape, "the shape of its source");
  if (args.rounding != RAPT_ROUND_UP && args.rounding != RAPT_ROUND_FLOOR)
    bad_value("rounding is ", args.rounding, "; it needs RAPT_ROUND_UP or RAPT_ROUND_FLOOR");

  // A scale of shape (1,) is the whole tensor's.
  const Tensor& scale = scales.tensor();
  const int32_t scale_rank = scale.rank() == 1 && scale.extent(0) == 1 ? 0 : scale.rank();
  AxisOrder order = as_stored(shape.rank);
  if (scales.blocked()) {
    order = with_axis_last(shape.rank, scales.block_axis(source));
    scales.require_block_shape(data);
  } else if (scale_rank > 0) {
    source.require_rank(layout.rank, layout.axes);
    if (scale_rank == 2 && layout.packed())
      bad_value(scales.tensor().has_shape(), "; it needs () or (H,), since a packed tensor alone ",
                "does not tell its sequences apart");
    order = by_head(layout);
  }
  const auto [outer, heads, tokens, dim] = extents_in(order, source);
  core::Conversion conversion{view_in(order, values), {}, outer, heads, tokens, dim};
  conversion.quantizing = quantizing;
  conversion.rounding = args.rounding == RAPT_ROUND_UP ? core::Rounding::up : core::Rounding::floor;
  if (scales.blocked()) {
    conversion.narrow = scales.by_blocks(view_in(order, data), view_in(order, scales.tensor()));
  } else {
    conversion.narrow = {view_in(order, data), scales.view_by_head(outer, heads),
                         core::Scaling::per_head};
    // Only scales that are read may be broadcast.
    if (quantizing && scale_rank == 2) scale.require_shape({2, {outer, heads}}, "(B, H)");
    conversion.head_scales = scale_rank == 0 ? 1 : scale_rank == 1 ? heads : outer * heads;
  }
  return conversion;
}

core::ScaleTiles read_tiles(const Scales& scales, int64_t named) {
  const Layout& layout = layout_named(named);
  const Tensor& tensor = scales.tensor();
  if (!scales.is_mxfp8()) bad_value("scale is not \"mxfp8\"; F8_128x4 needs that format");
  if (layout.packed()) bad_value("layout is \"thd\"; F8_128x4 needs \"bhsd\" or \"bshd\"");
  scales.require_block_types();
  tensor.require_rank(layout.rank, layout.axes);
  AxisOrder order = by_head(layout);
  const int32_t axis = scales.block_axis(tensor);
  const bool along_tokens = axis == layout.token_axis;
  if (along_tokens) std::swap(order[2], order[3]);
  if (axis != order[3])
    bad_value("block_axis is ", axis, "; F8_128x4 needs the last axis, or the tokens, axis ",
              layout.token_axis, " of ", layout.axes);
  const auto [batch, heads, rows, blocks] = extents_in(order, tensor);
  if (nominal_count({batch, heads, rows, blocks}) > 0x1p47)
    bad_value(tensor.has_shape(), "; to be padded to whole tiles it needs at most 2^47 elements");
  return {view_in(order, tensor), nullptr, 0, batch, heads, rows, blocks, along_tokens};
}

void move_tiled_scales(const rapt_tiled_scales_args& args, const rapt_context* context,
                       bool exporting) {
  const Scales scales({"scale"}, args.scales);
  const Tensor tiled({"tiled"}, args.tiled);
  core::ScaleTiles tiles = read_tiles(scales, args.layout);
  tiled.require_given();
  if (tiled.dtype() != RAPT_FLOAT8_E8M0) tiled.require_type(RAPT_UINT8);
  tiled.require_shape({1, {tiles.bytes()}}, "whole tiles of 128 rows by 4 blocks");
  tiles.tiled = static_cast<uint8_t*>(tiled.data());
  tiles.tiled_stride = tiled.stride(0);
  tiles.exporting = exporting;
  const Tensor& written = exporting ? tiled : scales.tensor();
  Footprint{scales.tensor(), std::array{exporting ? &scales.tensor() : &tiled},
            std::array{&written}}
      .require_usable();

  const Execution execution(context, tiled.device());
  (execution.on_cpu() ? cpu::move_tiled_scales : cuda::move_tiled_scales)(tiles,
                                                                          execution.launch());
  if (!written.empty()) execution.finish(written.data());
}

}  // namespace

void quantize(const rapt_quantize_args& args, const rapt_context* context) {
  const Tensor values({"x"}, args.values);
  const Tensor data({"data"}, args.data);
  const Scales scales({"scale"}, args.scales);
  const core::Conversion conversion = read_conversion(args, values, data, scales, true);
  Footprint{values, std::array{&values}, std::array{&data, &scales.tensor()}}.require_usable();
  const Execution execution(context, values.device());
  (execution.on_cpu() ? cpu::convert : cuda::convert)(conversion, execution.launch());
  if (!scales.tensor().empty()) execution.finish(scales.tensor().data());
}

void dequantize(const rapt_quantize_args& args, const rapt_context* context) {
  const Tensor values({"values"}, args.values);
  const Tensor data({"data"}, args.data);
  const Scales scales({"scale"}, args.scales);
  const core::Conversion conversion = read_conversion(args, values, data, scales, false);
  Footprint{data, std::array{&data, &scales.tensor()}, std::array{&values}}.require_usable();
  const Execution execution(context, data.device());
  (execution.on_cpu() ? cpu::convert : cuda::convert)(conversion, execution.launch());
  if (!values.empty()) execution.finish(values.data());
}

size_t tiled_scales_bytes(const rapt_tiled_scales_args& args) {
  return read_tiles(Scales({"scale"}, args.scales), args.layout).bytes();
}

void export_scales(const rapt_tiled_scales_args& args, const rapt_context* context) {
  move_tiled_scales(args, context, true);
}

void import_scales(const rapt_tiled_scales_args& args, const rapt_context* context) {
  move_tiled_scales(args, context, false);
}

}  // namespace rapt::api
