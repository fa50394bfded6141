#include "api/onnx/padding_mask.hpp"

#include <cmath>

#include "api/validate/lengths.hpp"
#include "api/validate/mask_axes.hpp"

namespace rapt::api::onnx {

// Exporters write a mask of one column where there is none.
bool PaddingMask::says_nothing() const {
  return !mask || mask.is_shaped({2, {queries.outer, 1}}) || mask.is_shaped({2, {1, 1}});
}

void PaddingMask::check() const {
  if (!mask) return;
  mask.require_integer();
  if (std::isnan(of_padding) || of_padding == INFINITY)
    bad_value("mask_filter_value is ", of_padding, "; it needs a number below infinity");
  const int64_t batch = queries.outer;
  const int64_t longest = mask.rank() == kMaxRank ? core::greater(mask.extent(3), keys) : keys;
  for (const Shape& shape : {Shape{1, {batch}}, Shape{1, {2 * batch}}, Shape{1, {3 * batch + 2}},
                             Shape{2, {batch, keys}}, Shape{3, {batch, queries.tokens, keys}}}) {
    if (mask.is_shaped(shape)) return;
  }
  if (says_nothing() ||
      (mask.is_shaped({4, {batch, 1, longest, longest}}) && queries.tokens <= keys))
    return;
  bad_value(mask.has_shape(), "; it needs (B,), (2 * B,), (3 * B + 2,), (B, T), (B, S, T) or ",
            "(B, 1, M, M), where B is ", batch, ", S is ", queries.tokens, ", T is ", keys,
            ", and the last needs S <= T <= M");
}

core::Integers PaddingMask::starts_in(core::Integers ends) const {
  if (mask.extent(0) != 2 * queries.outer) return {};
  ends.data =
      static_cast<const char*>(ends.data) + queries.outer * ends.stride * mask.element_bytes();
  return ends;
}

core::View PaddingMask::flag_strides() const {
  const int32_t last = mask.rank() - 1;
  return {nullptr, mask.stride(0), 0, last > 1 ? mask.stride(last - 1) : 0, mask.stride(last)};
}

void PaddingMask::plan(Steps& steps, const Tensor& bias) const {
  core::Problem& problem = steps.problem;
  if (says_nothing() || gives_lengths()) {
    if (bias) steps.mask(bias);
    if (says_nothing()) return;
    problem.keys.lens = mask.integers();
    problem.kv_starts = starts_in(problem.keys.lens);
    return;
  }

  core::PaddingBias step;
  Extents extents{queries.outer, 1, mask.rank() > 2 ? queries.tokens : 1, keys};
  if (bias) {
    step.bias = MaskAxes(bias).view;
    extents.heads = bias.extent(1);
    if (bias.extent(2) != 1) extents.tokens = queries.tokens;
  }
  if (mask.rank() == 1) {
    step.ends = mask.integers();
    step.starts = starts_in(step.ends);
  } else {
    step.flag_strides = flag_strides();
    step.flags = mask.integers();
    step.flags.stride = 1;
    // A square mask has a row for each position, and the queries are the last of these.
    const int64_t rows_before = mask.rank() == kMaxRank ? keys - queries.tokens : 0;
    step.flags.data = static_cast<const char*>(step.flags.data) +
                      rows_before * step.flag_strides.token_stride * mask.element_bytes();
  }
  const bool wide = problem.q.element == core::Element::f64;
  step.to = steps.scratch(wide ? core::Element::f64 : core::Element::f32, extents).view;
  if (extents.heads == 1) step.to.head_stride = 0;
  if (extents.tokens == 1) step.to.token_stride = 0;
  step.outer = extents.outer;
  step.heads = extents.heads;
  step.queries = extents.tokens;
  step.keys = keys;
  step.of_padding = of_padding;
  problem.mask = {step.to};
  steps.before_append.emplace_back(step);
}

void PaddingMask::check_values(const core::Launch& launch) const {
  HostIntegers host(launch);
  if (says_nothing() || !gives_lengths() || !host.readable()) return;
  const auto batch = static_cast<int32_t>(queries.outer);
  const core::Integers ends = host.read(mask);
  check_tokens({core::Storage::dense, keys, ends, {}}, batch, mask.name().text, "");
  const core::Integers starts = starts_in(ends);
  for (int32_t index = 0; starts && index < batch; ++index) {
    if (starts[index] < 0)
      bad_value(Name{mask.name().text, int64_t{batch} + index}, " is ", starts[index],
                "; it needs a first key of 0 or more");
  }
}

}  // namespace rapt::api::onnx
