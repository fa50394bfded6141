// Which scale goes with each element of a quantised tensor.
#pragma once

#include "core/formats/float8.hpp"
#include "core/sequence.hpp"

namespace rapt::core {

RAPT_SHARED bool is_quantized(const Operand& operand) { return operand.scaling != Scaling::none; }

RAPT_SHARED bool has_quantized_input(const Problem& problem) {
  return is_quantized(problem.q) || is_quantized(problem.k) || is_quantized(problem.v) ||
         is_quantized(problem.qv);
}

// The element offset in `scales` for the row at (outer, head, token), which `sequence` owns.
RAPT_SHARED int64_t scale_offset(const Operand& operand, int64_t sequence, int64_t outer,
                                 int64_t head, int64_t token) {
  if (operand.scaling == Scaling::per_head) return operand.scales.offset(sequence, head, 0);
  const bool shared = operand.scaling == Scaling::blocks_of_tokens;
  return operand.scales.offset(outer, head, shared ? token / block_of(operand.element) : token);
}

RAPT_SHARED int64_t query_scale_offset(const Operand& q, const Sequence& sequence, int32_t head,
                                       int32_t query) {
  if (q.heads_per_scale > 1) head /= q.heads_per_scale;
  return scale_offset(q, sequence.index, sequence.index, head, sequence.first_query_row + query);
}

// A scale of any float type, or E8M0.
RAPT_SHARED float scale_at(const View& scales, int64_t offset) {
  if (scales.element != Element::e8m0) return load_real<float>(scales.data, scales.element, offset);
  return Format<Element::e8m0>::widen(static_cast<const uint8_t*>(scales.data)[offset]);
}

// The scale of one column of the row whose scale_offset is `row`.
RAPT_SHARED float load_scale(const Operand& operand, int64_t row, int64_t column) {
  const View& scales = operand.scales;
  if (operand.scaling == Scaling::per_head)
    return load_real<float>(scales.data, scales.element, row);
  if (operand.scaling == Scaling::fp8_blocks)
    return scale_at(scales,
                    row + static_cast<uint32_t>(column) / operand.block * scales.dim_stride);
  const int64_t step =
      operand.scaling == Scaling::blocks_of_dims ? column / block_of(operand.element) : column;
  const uint8_t bits = static_cast<const uint8_t*>(scales.data)[row + step * scales.dim_stride];
  return with_quantized_format(operand.element, [=](auto format) RAPT_INLINED {
    return decltype(format)::Scale::widen(bits);
  });
}

// Dequantises one column of a row. Its value is the float32 product, whatever then reads it.
RAPT_SHARED float load_quantized(const Operand& operand, int64_t row, int64_t scale_row,
                                 int64_t column) {
  const uint8_t bits = static_cast<const uint8_t*>(operand.data)[row + column * operand.dim_stride];
  return widen_float8(bits, operand.element) * load_scale(operand, scale_row, column);
}

}  // namespace rapt::core
