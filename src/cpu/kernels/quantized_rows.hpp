// Dequantising rows of 8-bit elements. Their bits are moved into float16's fields, which the CPU
// widens in one instruction, and the scales are applied after that.
#pragma once

#include "core/formats/scales.hpp"
#include "cpu/kernels/rows.hpp"

namespace rapt::cpu {

// The scale_offset of each key's row in `operand`, which is k or v.
template <class S>
void locate_scales(const core::Problem& problem, const core::WorkTile& work,
                   const core::Operand& of_operand, Keys keys, int64_t* scales) {
  const core::Operand operand = of_operand;  // Stores cannot alias copies.
  const int32_t sequence = work.sequence.index;
  const int32_t head = work.kv_head;
  for_each_run(problem, work, keys, [&](core::KeyPlace place, int32_t adjacent) RAPT_INLINED {
    for (int32_t key = 0; key < adjacent; ++key)
      *scales++ = core::scale_offset(operand, sequence, place.outer, head, place.token + key);
  });
}

// An element's value divided by that of the float16 that holds its bits.
RAPT_SHARED constexpr float float16_factor(Element element) {
  return core::select_quantized_format(
      element, [](auto format) RAPT_INLINED { return decltype(format)::kFloat16Factor; });
}

inline constexpr int kFloat16MantissaBits = 10;

// Every E8M0 scale. A broadcast from this table replaces eight instructions.
struct BlockScales {
  float of[256];
  constexpr BlockScales() : of() {
    for (int bits = 0; bits < 256; ++bits)
      of[bits] = __builtin_bit_cast(float, core::Format<Element::e8m0>::float_bits(bits));
  }
};
inline constexpr BlockScales kBlockScales;

// Does a RowCopy of a quantised operand.
template <class S>
class Dequantizer {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr bool kSingle = S::kElement == Element::f32;
  static constexpr int64_t kPerVector = 2 * S::kLanes;  // as float16, these fill a vector
  using Bits16 = Vector<uint16_t, kPerVector>;

 public:
  // Row i has the scale_offset scales[i] + scale_shift.
  [[gnu::noinline]] static void dequantize(const RowCopy<S>& rows, const core::Operand& of_operand,
                                           const int64_t* scales, int64_t scale_shift = 0) {
    const RowCopy<S> copy = rows;  // Stores cannot alias copies.
    const core::Operand operand = of_operand;
    int32_t done = 0;
    if constexpr (kSingle) done = dequantize_vectors(copy, operand, scales, scale_shift);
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

  // Whether as_float16 can take the operand, if its scales can be applied later.
  static bool suits_float16(const core::Operand& operand, int32_t dims) {
    return kSingle && operand.dim_stride == 1 && dims % kPerVector == 0;
  }

  // The first step of `dequantize`, for rows of whole vectors. It leaves out float16_factor and the
  // scale.
  [[gnu::noinline]] static void as_float16(const RowCopy<S>& rows) {
    if constexpr (kSingle) {
      core::with_quantized_format(rows.view.element, [&](auto format) RAPT_INLINED {
        copy_as_float16<decltype(format)::kElement>(rows);
      });
    }
  }

  // As core::widen_e8m0.
  RAPT_SHARED static Vec widen_e8m0(typename S::Bits bits) {
    using Bits = typename S::Bits;
    return S::from_bits(bits << 23 | (((bits + 1) & 0xFE) == 0 ? Bits{} + 0x400000 : Bits{}));
  }

 private:
  // As core::widen_float8, as far as float16.
  template <Element kElement>
  RAPT_SHARED static Bits16 load_as_float16(RowAddress from) {
    const Bits16 bits = S::Isa::load_signed_bytes(from);
    using F = core::Format<kElement>;
    constexpr int kShift = kFloat16MantissaBits - F::kMantissaBits;
    if constexpr (kShift == 8) return bits << 8;
    static_assert(kShift == 8 || (kShift == 7 && F::kInfinity == F::kNan),
                  "this format needs its own way into float16's fields");
    // The exponent's highest bit now repeats the sign. It must be set only for NaN, whose bits
    // alone carry into it.
    const Bits16 moved = bits << 7;
    return moved ^ ((moved + 0x80) & 0x4000);
  }

  template <Element kElement>
  RAPT_SHARED static void copy_as_float16(const RowCopy<S> copy) {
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
    for (int64_t dim = 0; dim < copy.dims; dim += kPerVector, to += S::kLanes) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row)
        write(to + row * copy.to_stride, load_as_float16<kElement>(from[row] + dim));
    }
  }

  // Returns how many of each row's elements it could take as whole vectors.
  RAPT_SHARED static int32_t dequantize_vectors(const RowCopy<S>& copy,
                                                const core::Operand& operand, const int64_t* scales,
                                                int64_t scale_shift) {
    const bool by_tokens = operand.scaling == core::Scaling::blocks_of_tokens;
    if (operand.dim_stride != 1 || (by_tokens && operand.scales.dim_stride != 1)) return 0;
    // The loops below take block scales that are E8M0, and that cover whole vectors.
    if (core::block_scale_format(operand.element) != Element::e8m0 ||
        core::block_of(operand.element) % kPerVector != 0)
      return 0;
    const bool fp8_blocks = operand.scaling == core::Scaling::fp8_blocks;
    if (fp8_blocks && operand.block % S::kLanes != 0 && operand.block < copy.dims) return 0;
    RowCopy<S> as_f16 = copy;
    as_f16.dims = static_cast<int32_t>(copy.dims / kPerVector * kPerVector);
    as_f16.to += as_f16.dims / 2;
    as_float16(as_f16);

    const Float16Rows rows{copy.to, copy.to_stride, as_f16.dims, float16_factor(operand.element)};
    if (by_tokens) {
      apply_shared_scales(rows, copy.count,
                          static_cast<const uint8_t*>(operand.scales.data) + scale_shift, scales);
    } else if (fp8_blocks) {
      for (int32_t row = 0; row < copy.count; ++row)
        apply_fp8_blocks(rows, row, operand, scales[row] + scale_shift);
    } else {
      for (int32_t row = 0; row < copy.count; ++row)
        apply_row_scales(rows, row, operand, scales[row] + scale_shift);
    }
    return as_f16.dims;
  }

  // Rows whose second half holds their elements as float16, which widens fastest from memory. They
  // are dequantised from the front, so no element is overwritten before it is read.
  struct Float16Rows {
    Real* first;
    int64_t stride;
    int64_t dims;
    float factor;

    RAPT_SHARED void dequantize(int64_t row, int64_t dim, Vec scale) const {
      Real* to = first + row * stride;
      const RowAddress as_f16 = reinterpret_cast<RowAddress>(to + dims / 2);
      S::store(to + dim, S::Isa::load_f16(as_f16 + dim * 2) * factor * scale);
    }
  };

  RAPT_SHARED static void apply_row_scales(const Float16Rows& rows, int32_t row,
                                           const core::Operand& operand, int64_t scale_offset) {
    int64_t dim = 0;
    if (operand.scaling == core::Scaling::blocks_of_dims) {
      const int32_t block = core::block_of(operand.element);
      const uint8_t* scale_bits = static_cast<const uint8_t*>(operand.scales.data) + scale_offset;
      for (; dim + block <= rows.dims; scale_bits += operand.scales.dim_stride) {
        const Vec scale = S::splat(kBlockScales.of[*scale_bits]);
#pragma GCC unroll 8
        for (int vector = 0; vector < block / S::kLanes; ++vector, dim += S::kLanes)
          rows.dequantize(row, dim, scale);
      }
    }
    if (dim == rows.dims) return;
    const Vec scale = S::splat(core::load_scale(operand, scale_offset, dim));
    for (; dim < rows.dims; dim += S::kLanes) rows.dequantize(row, dim, scale);
  }

  // No vector lies in two blocks.
  RAPT_SHARED static void apply_fp8_blocks(const Float16Rows& rows, int32_t row,
                                           const core::Operand& operand, int64_t scale_offset) {
    for (int64_t dim = 0; dim < rows.dims; scale_offset += operand.scales.dim_stride) {
      const Vec scale = S::splat(core::load_scale(operand, scale_offset, 0));
      const int64_t end = core::lesser(dim + operand.block, rows.dims);
#pragma GCC unroll 4
      for (; dim < end; dim += S::kLanes) rows.dequantize(row, dim, scale);
    }
  }

  // Rows kMostStreams apart are near tokens in decode as in prefill, and mostly share their scales.
  RAPT_SHARED static void apply_shared_scales(const Float16Rows& rows, int32_t count,
                                              const uint8_t* scale_bits, const int64_t* scales) {
    for (int32_t stream = 0; stream < kMostStreams<S>; ++stream) {
      for (int32_t first = stream, end = first; first < count; first = end) {
        while (end < count && scales[end] == scales[first]) end += kMostStreams<S>;
        const uint8_t* shared = scale_bits + scales[first];
        for (int64_t dim = 0; dim < rows.dims; dim += kPerVector) {
          const Vec low = widen_e8m0(S::Isa::load_bytes(shared + dim));
          const Vec high = widen_e8m0(S::Isa::load_bytes(shared + dim + S::kLanes));
          for (int32_t row = first; row < end; row += kMostStreams<S>) {
            rows.dequantize(row, dim, low);
            rows.dequantize(row, dim + S::kLanes, high);
          }
        }
      }
    }
  }
};

}  // namespace rapt::cpu
