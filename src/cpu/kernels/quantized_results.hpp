// Writing a row of an 8-bit output. The common formats take whole vectors, and get the same bits as
// from core::quantize_row.
#pragma once

#include "cpu/ops/quantize_results.hpp"
#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

// core::quantize_value, as adjacent e4m3 elements.
template <class S>
RAPT_SHARED void store_e4m3(void* to, typename S::Vec value, float scale) {
  using Format = core::Format<Element::e4m3>;
  constexpr uint32_t kDropped = core::kFloatMantissaBits - Format::kMantissaBits;
  constexpr uint32_t kBiasChange = (core::kFloatBias - Format::kBias) << core::kFloatMantissaBits;
  constexpr uint32_t kLeastNormal = kBiasChange + (1U << core::kFloatMantissaBits);
  constexpr uint32_t kAnchor = kLeastNormal + (kDropped << core::kFloatMantissaBits);
  const typename S::Vec quotient = value == 0 ? value : value / scale;
  const typename S::Vec size = S::from_bits(S::bits(quotient) & INT32_MAX);
  const auto kept =
      S::bits(size < Format::kLargest ? size : S::splat(Format::kLargest)) - kBiasChange;
  const auto normal = (kept + (1U << (kDropped - 1)) - 1 + (kept >> kDropped & 1)) >> kDropped;
  const auto subnormal = S::bits(size + core::float_of(kAnchor)) - kAnchor;
  const auto finite = size < core::float_of(kLeastNormal) ? subnormal : normal;
  const auto bits = value * 0 + size >= 0 ? finite : typename S::Bits{} + Format::kNan;
  write(to, __builtin_convertvector(bits | (S::bits(quotient) >> 24 & 0x80),
                                    Vector<uint8_t, S::kLanes>));
}

// Chooses and writes the scale of a block of MXFP8.
template <class S>
RAPT_SHARED float settle_block_scale(const float* block, uint8_t& scale) {
  typename S::Vec amax{};
  for (int32_t dim = 0; dim < core::kScaleBlock; dim += S::kLanes) {
    const typename S::Vec size = S::from_bits(S::bits(S::load(block + dim)) & INT32_MAX);
    amax = S::max(amax, size < INFINITY ? size : S::splat(0));
  }
  scale = core::block_scale(S::max_of_lanes(amax)[0], Element::e4m3, core::Rounding::up);
  return core::widen_e8m0(scale);
}

// Writes values * factor. `values` fills whole vectors, and is overwritten.
template <class S>
[[gnu::noinline]] void store_quantized_row(const core::Operand& out, core::RowPlace place,
                                           int32_t dims, typename S::Real* values,
                                           typename S::Real factor) {
  for (int32_t dim = 0; dim < dims; dim += S::kLanes)
    S::store(values + dim, S::load(values + dim) * factor);
  if constexpr (S::kElement == Element::f32) {
    const bool by_head = out.scaling == core::Scaling::per_head && dims % S::kLanes == 0;
    const bool by_block =
        out.scaling == core::Scaling::blocks_of_dims && dims % core::kScaleBlock == 0;
    if (out.element == Element::e4m3 && out.dim_stride == 1 && (by_head || by_block)) {
      const int64_t first_scale =
          core::scale_offset(out, place.outer, place.outer, place.head, place.token);
      float scale = by_head ? core::scale_at(out.scales, first_scale) : 1;
      for (int32_t dim = 0; dim < dims; dim += S::kLanes) {
        if (by_block && dim % core::kScaleBlock == 0)
          scale = settle_block_scale<S>(
              values + dim,
              static_cast<uint8_t*>(
                  out.scales.data)[first_scale + dim / core::kScaleBlock * out.scales.dim_stride]);
        store_e4m3<S>(static_cast<uint8_t*>(out.data) + place.in(out) + dim, S::load(values + dim),
                      scale);
      }
      return;
    }
  }
  quantize_row({.data = values, .dim_stride = 1, .element = S::kElement}, out, place, dims);
}

}  // namespace rapt::cpu
