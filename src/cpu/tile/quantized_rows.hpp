// Widening rows of 8-bit elements, and applying their scales.
#pragma once

#include "core/scales.hpp"
#include "cpu/tile/rows.hpp"

namespace rapt::cpu {

// The scale_offset of each key's row in `operand`, which is k or v.
template <class S>
void locate_scales(const core::Problem& problem, const core::Work& work,
                   const core::Operand& operand, Range keys, int64_t* scales) {
  for_each_run(problem, work, keys, [&](core::KeyPlace place, int32_t adjacent) RAPT_INLINE_LAMBDA {
    for (int32_t key = 0; key < adjacent; ++key)
      *scales++ = core::scale_offset(operand, work.sequence.index, place.outer, work.kv_head,
                                     place.token + key);
  });
}

// Does a RowCopy of a quantised operand.
template <class S>
class Dequantizer {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  // Row i has the scale_offset scales[i] + scale_shift.
  [[gnu::noinline]] static void widen(const RowCopy<S>& rows, const core::Operand& of_operand,
                                      const int64_t* scales, int64_t scale_shift = 0) {
    const RowCopy<S> copy = rows;  // Stores cannot alias copies.
    const core::Operand operand = of_operand;
    const int32_t padded = round_up(copy.dims, S::kLanes);
    for (int32_t row = 0; row < copy.count; ++row) {
      const RowAddress codes = copy.rows[row] + copy.offset;
      const int64_t scale_row = scales[row] + scale_shift;
      Real* to = copy.to + row * copy.to_stride;
      int32_t dim = 0;
      if constexpr (S::kElement == Element::f32) {
        dim = operand.element == Element::e4m3
                  ? widen_vectors<Element::e4m3>(operand, codes, scale_row, copy.dims, to)
                  : widen_vectors<Element::e5m2>(operand, codes, scale_row, copy.dims, to);
      }
      const int64_t offset = codes - static_cast<RowAddress>(operand.data);
      for (; dim < padded; ++dim)
        to[dim] = dim < copy.dims ? core::load_quantized(operand, offset, scale_row, dim) : 0;
    }
  }

 private:
  // As core::widen_float8.
  template <Element kElement>
  RAPT_SHARED static Vec load_codes(RowAddress from) {
    using Halves = Vector<uint16_t, S::kLanes>;
    Halves halves = S::Isa::load_signed_bytes(from);
    if constexpr (kElement == Element::e5m2) {
      halves <<= 8;
      return S::Isa::load_f16(&halves);
    } else {
      halves = halves << 7 & 0xBFFF;
      halves |= (halves + 0x80) & 0x4000;  // only NaN's code carries, and then fills the exponent
      return S::Isa::load_f16(&halves) * 256;
    }
  }

  // As core::widen_e8m0.
  RAPT_SHARED static Vec load_block_scales(const uint8_t* from) {
    using Bits = typename S::Bits;
    const Bits codes = __builtin_convertvector(S::Isa::load_signed_bytes(from), Bits) & 0xFF;
    return S::from_bits(codes << 23 | (((codes + 1) & 0xFE) == 0 ? Bits{} + 0x400000 : Bits{}));
  }

  // Returns how many of the row's elements it could take as whole vectors.
  template <Element kElement>
  RAPT_SHARED static int32_t widen_vectors(const core::Operand& operand, RowAddress codes,
                                           int64_t scale_row, int32_t dims, Real* to) {
    if (operand.dim_stride != 1) return 0;
    const int32_t whole = dims / S::kLanes * S::kLanes;
    const auto store = [&](int64_t dim, Vec scale) RAPT_INLINE_LAMBDA {
      S::store(to + dim, load_codes<kElement>(codes + dim) * scale);
    };
    if (operand.scaling == core::Scaling::blocks_of_tokens) {
      if (operand.scales.dim_stride != 1) return 0;
      const uint8_t* scales = static_cast<const uint8_t*>(operand.scales.data) + scale_row;
      for (int64_t dim = 0; dim < whole; dim += S::kLanes)
        store(dim, load_block_scales(scales + dim));
      return whole;
    }
    const int64_t sharing = operand.scaling == core::Scaling::per_head ? whole : core::kScaleBlock;
    for (int64_t dim = 0; dim < whole;) {
      const Vec scale = S::splat(core::load_scale(operand, scale_row, dim));
      for (const int64_t end = lesser<int64_t>(dim + sharing, whole); dim < end; dim += S::kLanes)
        store(dim, scale);
    }
    return whole;
  }
};

}  // namespace rapt::cpu
