// In what form decode reads K or V, and which products then serve.
#pragma once

#include "cpu/kernels/block_scaled.hpp"
#include "cpu/kernels/planes.hpp"

namespace rapt::cpu {

// Rows are read in place, or from a copy as float16 with no scale, or from a copy as operands.
// Where tokens are innermost, that copy is of the whole block. Small heads are read as planes.
enum class Source : uint8_t { in_place, float16, operands, transposed, planes };

RAPT_SHARED bool is_planes(Source source) { return source == Source::planes; }

template <class S>
Source choose_source(const core::Problem& problem, const core::Sequence& sequence,
                     const core::Operand& operand, int32_t dims, int32_t per_vector) {
  if (core::is_quantized(operand)) {
    const bool scales_later =
        operand.scaling == core::Scaling::per_head ||
        BlockScaled<S>::suits(operand, dims, int64_t{sequence.queries} * problem.group());
    return scales_later && Dequantizer<S>::suits_float16(operand, dims) ? Source::float16
                                                                        : Source::operands;
  }
  if (!problem.has_qv() && Planes<S>::suit(dims, sequence.keys.size(), problem.group()))
    return Source::planes;
  if (has_tokens_innermost(operand, dims)) return Source::transposed;
  return fills_vectors(operand, dims, per_vector) ? Source::in_place : Source::operands;
}

// The type that the products read.
template <class S>
Element element_of(const core::Operand& operand, Source source, int32_t dims) {
  if (source == Source::in_place || (is_planes(source) && has_tokens_innermost(operand, dims)))
    return operand.element;
  return source == Source::float16 ? Element::f16 : S::kElement;
}

template <class S, int kRows>
decltype(RowGroup<S>::Side::multiply) product_for(const core::Operand& operand, Source source,
                                                  int32_t dims, bool makes_scores) {
  using Group = RowGroup<S>;
  if constexpr (S::kElement == Element::f32 && !S::kPairs) {
    if (source == Source::float16 && BlockScaled<S>::has_blocks(operand))
      return makes_scores ? BlockScaled<S>::template multiply_qk<kRows>
                          : BlockScaled<S>::template multiply_pv<kRows>;
  }
  decltype(Group::Side::multiply) product = nullptr;
  with_operand_reader<S>(element_of<S>(operand, source, dims), [&](auto reader) {
    // Planes swap the products' roles.
    product = makes_scores != is_planes(source)
                  ? Group::template multiply_qk<decltype(reader), kRows>
                  : Group::template multiply_pv<decltype(reader), kRows>;
  });
  return product;
}

}  // namespace rapt::cpu
