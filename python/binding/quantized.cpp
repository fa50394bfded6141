#include "quantized.hpp"

#include <algorithm>
#include <string_view>

#include "functions.hpp"
#include "runner.hpp"
#include "scalars.hpp"

namespace rapt::python {
namespace {

constexpr int32_t kScaleBlock = 32;

// A Quantized is frozen, so its fields live as long as it does.
nb::handle field(nb::handle quantized, const char* name) {
  return nb::getattr(quantized, name).ptr();
}

// The place of `value` among `choices`.
int32_t read_choice(const char* name, nb::handle value,
                    std::initializer_list<std::string_view> choices, const char* needed) {
  const auto* found = std::ranges::find(choices, std::string_view(read_text(name, value)));
  if (found == choices.end())
    raise(PyExc_ValueError, "%s is %.80R; it needs %s", name, value.ptr(), needed);
  return static_cast<int32_t>(found - choices.begin());
}

int32_t read_format(nb::handle format) {
  return RAPT_FP8 + read_choice("format", format, {"fp8", "mxfp8"}, "'fp8' or 'mxfp8'");
}

int32_t axes_after(nb::handle block_axis, int32_t rank) {
  const int64_t axis = read_integer("block_axis", block_axis);
  if (axis < -rank || axis >= rank)
    raise(PyExc_ValueError, "block_axis is %R; it needs one of the tensor's %d axes",
          block_axis.ptr(), rank);
  return static_cast<int32_t>(axis < 0 ? -1 - axis : rank - 1 - axis);
}

void require_few_axes(const char* name, const rapt_tensor& tensor) {
  if (tensor.ndim > kMaxRank)
    raise(PyExc_ValueError, "%s has %d axes; it needs at most 4", name, tensor.ndim);
}

rapt_tensor describe_like(Tensors& tensors, const rapt_tensor& like, rapt_dtype dtype) {
  return tensors.describe({like.shape, static_cast<size_t>(like.ndim)}, dtype);
}

int32_t read_block(nb::handle block) {
  const int64_t length = read_integer("block", block);
  if (length < 1 || length > RAPT_MAX_HEAD_SIZE)
    raise(PyExc_ValueError, "block is %R; it needs 1 to %d", block.ptr(), RAPT_MAX_HEAD_SIZE);
  return static_cast<int32_t>(length);
}

// Those of MXFP8, or of FP8 if `block` is given.
rapt_scales describe_block_scales(Tensors& tensors, const rapt_tensor& data, nb::handle block_axis,
                                  nb::handle block = nb::none()) {
  const int32_t after = axes_after(block_axis, data.ndim);
  const bool mxfp8 = block.is_none();
  const int32_t length = mxfp8 ? kScaleBlock : read_block(block);
  std::array<int64_t, kMaxRank> shape{};
  std::copy_n(data.shape, data.ndim, shape.begin());
  int64_t& blocked = shape[data.ndim - 1 - after];
  blocked = (blocked + length - 1) / length;
  return {tensors.describe({shape.data(), static_cast<size_t>(data.ndim)},
                           mxfp8 ? RAPT_UINT8 : RAPT_FLOAT32),
          mxfp8 ? RAPT_MXFP8 : RAPT_FP8_BLOCKS(length), after};
}

// The scale has `rank` axes: (), (H,) or (B, H).
rapt_scales describe_head_scales(Tensors& tensors, const rapt_tensor& data, rapt_layout layout,
                                 int32_t rank) {
  std::array<int64_t, 2> shape{1, 1};  // the library refuses data that does not fit the layout
  if (data.ndim >= 3) shape = {data.shape[0], data.shape[layout == RAPT_BSHD ? 2 : 1]};
  return {tensors.describe(std::span(shape).last(rank), RAPT_FLOAT32), RAPT_FP8, 0};
}

// `block` stands apart, since stored traces hold the others as one tuple.
nb::tuple quantize(const nb::tuple& values, nb::handle block) {
  struct Given {
    nb::handle x, format, element, block_axis, rounding, per, layout;
  };
  const auto given = unpack<Given>(values);
  Tensors tensors("x", given.x);
  rapt_quantize_args args{};
  args.size = sizeof args;
  args.values = tensors.leader();
  require_few_axes("x", args.values);
  args.layout = read_layout(given.layout);
  args.rounding = read_choice("rounding", given.rounding, {"up", "floor"}, "'up' or 'floor'");
  const bool e4m3 =
      read_choice("element", given.element, {"e4m3", "e5m2"}, "'e4m3' or 'e5m2'") == 0;
  const int32_t scale_rank = read_choice("per", given.per, {"tensor", "head", "sequence_head"},
                                         "'tensor', 'head' or 'sequence_head'");
  const bool mxfp8 = read_format(given.format) == RAPT_MXFP8;
  const bool blocked = mxfp8 || !block.is_none();
  if (mxfp8 && !block.is_none())
    raise(PyExc_ValueError, "block is %R; it needs to be left out for 'mxfp8'", block.ptr());
  if (blocked && scale_rank > 0)
    raise(PyExc_ValueError, "per is %R; it needs to be left out %s", given.per.ptr(),
          mxfp8 ? "for 'mxfp8'" : "with block");

  args.data = describe_like(tensors, args.values, e4m3 ? RAPT_FLOAT8_E4M3 : RAPT_FLOAT8_E5M2);
  args.scales = blocked ? describe_block_scales(tensors, args.values, given.block_axis, block)
                        : describe_head_scales(tensors, args.values, args.layout, scale_rank);
  const nb::handle data = tensors.allocate("data", args.data);
  const nb::handle scale = tensors.allocate("scale", args.scales.tensor);
  Runner(tensors).run(rapt_quantize, args);
  return nb::make_tuple(data, scale);
}

nb::object dequantize(nb::handle quantized, nb::handle layout) {
  Tensors tensors("data", data_of(quantized));
  rapt_quantize_args args{};
  args.size = sizeof args;
  args.data = tensors.leader();
  require_few_axes("data", args.data);
  args.scales = scales_of(tensors, "scale", quantized, args.data);
  args.layout = read_layout(layout);
  args.values = describe_like(tensors, args.data, RAPT_FLOAT32);
  const nb::handle values = tensors.allocate("the result", args.values);
  Runner(tensors).run(rapt_dequantize, args);
  return nb::borrow(values);
}

nb::object export_scales(nb::handle quantized, nb::handle layout) {
  Tensors tensors("data", data_of(quantized));
  rapt_tiled_scales_args args{};
  args.size = sizeof args;
  args.scales = scales_of(tensors, "scale", quantized, tensors.leader());
  args.layout = read_layout(layout);
  size_t bytes = 0;
  check(rapt_tiled_scales_bytes(&args, &bytes));
  args.tiled = tensors.describe(std::array{static_cast<int64_t>(bytes)}, RAPT_UINT8);
  const nb::handle tiled = tensors.allocate("the result", args.tiled);
  Runner(tensors).run(rapt_export_scales, args);
  return nb::borrow(tiled);
}

nb::object import_scales(const nb::tuple& values) {
  struct Given {
    nb::handle data, tiled, block_axis, layout;
  };
  const auto given = unpack<Given>(values);
  Tensors tensors("data", given.data);
  require_few_axes("data", tensors.leader());
  rapt_tiled_scales_args args{};
  args.size = sizeof args;
  args.tiled = tensors.read("tiled", given.tiled);
  args.layout = read_layout(given.layout);
  args.scales = describe_block_scales(tensors, tensors.leader(), given.block_axis);
  const nb::handle scale = tensors.allocate("scale", args.scales.tensor);
  Runner(tensors).run(rapt_import_scales, args);
  return nb::borrow(scale);
}

}  // namespace

rapt_scales scales_of(Tensors& tensors, const char* name, nb::handle object,
                      const rapt_tensor& data, bool is_written) {
  if (!kind_of(object).is_quantized) return {};
  const nb::handle scale = field(object, "scale");
  const nb::handle block = field(object, "block");
  const int32_t format =
      block.is_none() ? read_format(field(object, "format")) : RAPT_FP8_BLOCKS(read_block(block));
  if (format == RAPT_FP8) return {tensors.read(name, scale, Lists::floats), RAPT_FP8, 0};
  return {is_written ? tensors.write(name, scale) : tensors.read(name, scale), format,
          axes_after(field(object, "block_axis"), data.ndim)};
}

void check_axes(const char* name, nb::handle object, rapt_layout layout, bool paged) {
  if (kind_of(object).is_quantized && !field(object, "layout").is_none())
    object.attr("check_axes")(name, layout_name(layout), paged);
}

int32_t must_fit(nb::handle object) {
  return kind_of(object).is_quantized && !field(object, "per").is_none() ? 1 : 0;
}

void define_quantization(nb::module_& module) {
  module.def("quantize", quantize, nb::arg(), nb::arg().none() = nb::none());
  module.def("dequantize", dequantize, nb::arg(), nb::arg().none());
  module.def("export_scales", export_scales, nb::arg(), nb::arg().none());
  module.def("import_scales", import_scales);
}

}  // namespace rapt::python
