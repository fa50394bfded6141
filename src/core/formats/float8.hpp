// Quantising one value, and choosing scales, for a format that is known only at run time.
#pragma once

#include <cfloat>

#include "core/formats/elements.hpp"

namespace rapt::core {

// MXFP8's block, for kernels that are laid out for it. Other code asks `block_of`.
inline constexpr int32_t kScaleBlock = Format<Element::e4m3>::kBlock;
inline constexpr uint8_t kNanByte = 0xFF;  // an element made of these is NaN, in every float type
inline constexpr float kHeadroom = 16;     // how much larger than today's a cache's values may get

// How a block's scale becomes a power of two. `floor` is OCP's rule, and may clip the block's
// largest values.
enum class Rounding : uint8_t { up, floor };

// A constant of the quantised format `element`.
#define RAPT_CONSTANT_OF(element, constant) \
  select_quantized_format(element,          \
                          [](auto format) RAPT_INLINED { return decltype(format)::constant; })

// How many elements share a block scale, and the format of that scale.
RAPT_SHARED constexpr int32_t block_of(Element element) {
  return RAPT_CONSTANT_OF(element, kBlock);
}
RAPT_SHARED constexpr Element block_scale_format(Element element) {
  return RAPT_CONSTANT_OF(element, Scale::kElement);
}

RAPT_SHARED constexpr float largest_float8(Element element) {
  return RAPT_CONSTANT_OF(element, kLargest);
}

RAPT_SHARED float widen_float8(uint8_t bits, Element element) {
  return with_quantized_format(
      element, [=](auto format) RAPT_INLINED { return decltype(format)::widen(bits); });
}

// Ties go to even, and finite values saturate. Infinity becomes NaN in a format that has none.
RAPT_SHARED uint8_t round_to_float8(float value, Element element) {
  const uint32_t dropped = kFloatMantissaBits - RAPT_CONSTANT_OF(element, kMantissaBits);
  const uint32_t bias_change = (kFloatBias - RAPT_CONSTANT_OF(element, kBias))
                               << kFloatMantissaBits;
  const uint32_t least_normal = bias_change + (1U << kFloatMantissaBits);
  const uint32_t magnitude = magnitude_bits(value);
  uint32_t bits = 0;
  if (magnitude >= kInfinityBits) {
    bits = select_quantized_format(element, [=](auto format) RAPT_INLINED {
      return magnitude == kInfinityBits ? decltype(format)::kInfinity : decltype(format)::kNan;
    });
  } else if (magnitude < least_normal) {
    // Beside this number, one unit in float32's last place is the subnormal step.
    const uint32_t anchor = least_normal + (dropped << kFloatMantissaBits);
    bits = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
  } else {
    const uint32_t kept = lesser(magnitude, bits_of(largest_float8(element))) - bias_change;
    bits = (kept + (1U << (dropped - 1)) - 1 + (kept >> dropped & 1)) >> dropped;
  }
  const uint32_t sign = bits_of(value) >> 24 & 0x80;
  return static_cast<uint8_t>(sign | bits);
}

#undef RAPT_CONSTANT_OF

// The bits of value / scale. A finite value saturates even where that quotient overflows.
RAPT_SHARED uint8_t quantize_value(float value, float scale, Element element) {
  const bool ignores_scale = value == 0 || magnitude_bits(value) >= kInfinityBits;
  return round_to_float8(ignores_scale ? value : clamp(value / scale, -FLT_MAX, FLT_MAX), element);
}

// Whether saturating would cost a finite value more than rounding ever does.
RAPT_SHARED bool clips(float value, float scale, Element element) {
  constexpr float kWithRoundingError = 17.0F / 16;
  const uint32_t limit = magnitude_bits(largest_float8(element) * kWithRoundingError * scale);
  return magnitude_bits(value) < kInfinityBits && magnitude_bits(value) > limit;
}

RAPT_SHARED float widen_e8m0(uint8_t bits) { return Format<Element::e8m0>::widen(bits); }

// The E8M0 scale of a block whose largest finite magnitude is `amax`.
RAPT_SHARED uint8_t block_scale(float amax, Element element, Rounding rounding) {
  constexpr int32_t kMantissa = (1 << kFloatMantissaBits) - 1;
  const auto have = static_cast<int32_t>(bits_of(amax));
  const auto limit = static_cast<int32_t>(bits_of(largest_float8(element)));
  const bool would_clip = (have & kMantissa) > (limit & kMantissa);
  const int32_t floor =
      (have >> kFloatMantissaBits) - (limit >> kFloatMantissaBits) + int32_t{kFloatBias};
  return static_cast<uint8_t>(greater(floor + (rounding == Rounding::up && would_clip ? 1 : 0), 0));
}

// The float32 scale of values whose largest finite magnitude is `amax`.
RAPT_SHARED float head_scale(float amax, Element element) {
  return amax == 0 ? 1.0F : greater(amax / (largest_float8(element) / kHeadroom), FLT_MIN);
}

}  // namespace rapt::core
