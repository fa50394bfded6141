// Widening rows of 8-bit elements, and applying their scales.
#pragma once

#include "core/formats/scales.hpp"
#include "cpu/kernels/rows.hpp"

namespace rapt::cpu {

// The scale_offset of each key's row in `operand`, which is k or v.
template <class S>
void locate_scales(const core::Problem& problem, const core::WorkTile& work,
                   const core::Operand& of_operand, Range keys, int64_t* scales) {
  const core::Operand operand = of_operand;  // Stores cannot alias copies.
  const int32_t sequence = work.sequence.index;
  const int32_t head = work.kv_head;
  for_each_run(problem, work, keys, [&](core::KeyPlace place, int32_t adjacent) RAPT_INLINE_LAMBDA {
    for (int32_t key = 0; key < adjacent; ++key)
      *scales++ = core::scale_offset(operand, sequence, place.outer, head, place.token + key);
  });
}

// What a code is worth, over the float16 that holds its bits.
RAPT_SHARED constexpr float float16_factor(Element element) {
  return element == Element::e4m3 ? 256 : 1;
}

// A broadcast from this table replaces eight instructions.
struct BlockScales {
  float of[256];
  constexpr BlockScales() : of() {
    for (int code = 0; code < 256; ++code)
      of[code] = __builtin_bit_cast(float, core::Format<Element::e8m0>::float_bits(code));
  }
};
inline constexpr BlockScales kBlockScales;

// Does a RowCopy of a quantised operand.
template <class S>
class Dequantizer {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr bool kSingle = S::kElement == Element::f32;
  static constexpr int64_t kCodes = 2 * S::kLanes;  // as float16, these fill a vector
  using Halves = Vector<uint16_t, kCodes>;

 public:
  // Row i has the scale_offset scales[i] + scale_shift.
  [[gnu::noinline]] static void widen(const RowCopy<S>& rows, const core::Operand& of_operand,
                                      const int64_t* scales, int64_t scale_shift = 0) {
    const RowCopy<S> copy = rows;  // Stores cannot alias copies.
    const core::Operand operand = of_operand;
    int32_t done = 0;
    if constexpr (kSingle) done = widen_vectors(copy, operand, scales, scale_shift);
    const int32_t padded = round_up(copy.dims, S::kLanes);
    for (int32_t row = 0; row < copy.count && done < padded; ++row) {
      const int64_t offset = copy.rows[row] + copy.offset - static_cast<RowAddress>(operand.data);
      Real* to = copy.to + row * copy.to_stride;
      for (int32_t dim = done; dim < padded; ++dim)
        to[dim] = dim < copy.dims
                      ? core::load_quantized(operand, offset, scales[row] + scale_shift, dim)
                      : 0;
    }
  }

  // Whether as_float16 can take the operand, whose one scale for each head is then applied later.
  static bool suits_float16(const core::Operand& operand, int32_t dims) {
    return kSingle && operand.scaling == core::Scaling::per_head && operand.dim_stride == 1 &&
           dims % kCodes == 0;
  }

  // The first half of `widen`, for rows of whole vectors. It leaves out float16_factor and the
  // scale.
  [[gnu::noinline]] static void as_float16(const RowCopy<S>& rows) {
    if constexpr (kSingle) {
      rows.view.element == Element::e4m3 ? copy_codes<Element::e4m3>(rows)
                                         : copy_codes<Element::e5m2>(rows);
    }
  }

 private:
  // As core::widen_float8, as far as float16.
  template <Element kElement>
  RAPT_SHARED static Halves load_codes(RowAddress from) {
    const Halves codes = S::Isa::load_signed_bytes(from);
    if constexpr (kElement == Element::e5m2) return codes << 8;
    // The exponent's top bit now repeats the sign. It must be set only for NaN, whose code alone
    // carries into it.
    const Halves moved = codes << 7;
    return moved ^ ((moved + 0x80) & 0x4000);
  }

  template <Element kElement>
  RAPT_SHARED static void copy_codes(const RowCopy<S> copy) {
    int32_t row = 0;
    for (; row + kMostStreams<S> <= copy.count; row += kMostStreams<S>)
      copy_rows<kElement, kMostStreams<S>>(copy, row);
    for (; row < copy.count; ++row) copy_rows<kElement, 1>(copy, row);
  }

  template <Element kElement, int kRows>
  RAPT_SHARED static void copy_rows(const RowCopy<S>& copy, int32_t first) {
    RowAddress from[kRows];
    for (int row = 0; row < kRows; ++row) from[row] = copy.rows[first + row] + copy.offset;
    Real* to = copy.to + first * copy.to_stride;
    for (int64_t dim = 0; dim < copy.dims; dim += kCodes, to += S::kLanes) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row)
        write(to + row * copy.to_stride, load_codes<kElement>(from[row] + dim));
    }
  }

  // As core::widen_e8m0.
  RAPT_SHARED static Vec load_block_scales(const uint8_t* from) {
    using Bits = typename S::Bits;
    const Bits codes = S::Isa::load_bytes(from);
    return S::from_bits(codes << 23 | (((codes + 1) & 0xFE) == 0 ? Bits{} + 0x400000 : Bits{}));
  }

  // Returns how many of each row's elements it could take as whole vectors.
  RAPT_SHARED static int32_t widen_vectors(const RowCopy<S>& copy, const core::Operand& operand,
                                           const int64_t* scales, int64_t scale_shift) {
    const bool by_tokens = operand.scaling == core::Scaling::blocks_of_tokens;
    if (operand.dim_stride != 1 || (by_tokens && operand.scales.dim_stride != 1)) return 0;
    RowCopy<S> halves = copy;
    halves.dims = static_cast<int32_t>(copy.dims / kCodes * kCodes);
    halves.to += halves.dims / 2;
    as_float16(halves);

    const HalfRows rows{copy.to, copy.to_stride, halves.dims, float16_factor(operand.element)};
    if (by_tokens) {
      apply_shared_scales(rows, copy.count,
                          static_cast<const uint8_t*>(operand.scales.data) + scale_shift, scales);
    } else {
      for (int32_t row = 0; row < copy.count; ++row)
        apply_row_scales(rows, row, operand, scales[row] + scale_shift);
    }
    return halves.dims;
  }

  // Rows whose second half holds their codes as float16, which widens fastest from memory. Widened
  // from the front, no code is overwritten before it is read.
  struct HalfRows {
    Real* first;
    int64_t stride;
    int64_t dims;
    float factor;

    RAPT_SHARED void widen(int64_t row, int64_t dim, Vec scale) const {
      Real* to = first + row * stride;
      const RowAddress halves = reinterpret_cast<RowAddress>(to + dims / 2);
      S::store(to + dim, S::Isa::load_f16(halves + dim * 2) * factor * scale);
    }
  };

  RAPT_SHARED static void apply_row_scales(const HalfRows& rows, int32_t row,
                                           const core::Operand& operand, int64_t scale_offset) {
    int64_t dim = 0;
    if (operand.scaling == core::Scaling::blocks_of_dims) {
      const uint8_t* code = static_cast<const uint8_t*>(operand.scales.data) + scale_offset;
      for (; dim + core::kScaleBlock <= rows.dims; code += operand.scales.dim_stride) {
        const Vec scale = S::splat(kBlockScales.of[*code]);
#pragma GCC unroll 8
        for (int part = 0; part < core::kScaleBlock / S::kLanes; ++part, dim += S::kLanes)
          rows.widen(row, dim, scale);
      }
    }
    if (dim == rows.dims) return;
    const Vec scale = S::splat(core::load_scale(operand, scale_offset, dim));
    for (; dim < rows.dims; dim += S::kLanes) rows.widen(row, dim, scale);
  }

  // Rows kMostStreams apart are near tokens in decode as in prefill, and mostly share their scales.
  RAPT_SHARED static void apply_shared_scales(const HalfRows& rows, int32_t count,
                                              const uint8_t* codes, const int64_t* scales) {
    for (int32_t stream = 0; stream < kMostStreams<S>; ++stream) {
      for (int32_t first = stream, end = first; first < count; first = end) {
        while (end < count && scales[end] == scales[first]) end += kMostStreams<S>;
        const uint8_t* shared = codes + scales[first];
        for (int64_t dim = 0; dim < rows.dims; dim += kCodes) {
          const Vec low = load_block_scales(shared + dim);
          const Vec high = load_block_scales(shared + dim + S::kLanes);
          for (int32_t row = first; row < end; row += kMostStreams<S>) {
            rows.widen(row, dim, low);
            rows.widen(row, dim + S::kLanes, high);
          }
        }
      }
    }
  }
};

}  // namespace rapt::cpu
