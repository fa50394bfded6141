// The 8-bit formats of the Open Compute Project: e4m3, e5m2, and the E8M0 scale of a block.
#pragma once

#include <cfloat>

#include "core/formats/elements.hpp"

namespace rapt::core {

inline constexpr int32_t kScaleBlock = 32;  // the elements that share an E8M0 scale
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint8_t kNanByte = 0xFF;  // an element made of these is NaN, in every float type
inline constexpr float kHeadroom = 16;     // how much larger than today's a cache's values may get

// How a block's scale becomes a power of two. `floor` is OCP's rule, and may clip the block's top.
enum class Rounding : uint8_t { up, floor };

RAPT_SHARED uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<uint32_t>(value);
#endif
}

RAPT_SHARED float float_of(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

// Magnitudes have the order of their bits.
RAPT_SHARED uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7FFFFFFF; }

RAPT_SHARED constexpr float largest_float8(Element element) {
  return element == Element::e4m3 ? 448.0F : 57344.0F;
}

RAPT_SHARED float widen_float8(uint8_t code, Element element) {
  if (element == Element::e5m2) return widen_f16(static_cast<uint16_t>(code << 8));
  // In float16's fields, a finite e4m3 value is 256 times too small, subnormal or not.
  const uint32_t magnitude = (code & 0x7FU) == 0x7F ? 0x7E00 : (code & 0x7FU) << 7;
  return widen_f16(static_cast<uint16_t>((code & 0x80U) << 8 | magnitude)) * 256;
}

// Ties go to even, and finite values saturate. Infinity stays infinite, or is NaN in e4m3.
RAPT_SHARED uint8_t round_to_float8(float value, Element element) {
  const bool e4m3 = element == Element::e4m3;
  const uint32_t dropped = e4m3 ? 20 : 21;
  const uint32_t bias_change = (e4m3 ? 127U - 7 : 127U - 15) << 23;
  const uint32_t least_normal = bias_change + (1U << 23);
  const uint32_t magnitude = magnitude_bits(value);
  uint32_t code = 0;
  if (magnitude >= kInfinityBits) {
    code = e4m3 ? 0x7F : magnitude == kInfinityBits ? 0x7C : 0x7E;
  } else if (magnitude < least_normal) {
    // Beside this number, one unit in float32's last place is the subnormal step.
    const uint32_t anchor = least_normal + (dropped << 23);
    code = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
  } else {
    const uint32_t kept = lesser(magnitude, bits_of(largest_float8(element))) - bias_change;
    code = (kept + (1U << (dropped - 1)) - 1 + (kept >> dropped & 1)) >> dropped;
  }
  return static_cast<uint8_t>((bits_of(value) >> 24 & 0x80) | code);
}

// The code of value / scale. A finite value saturates even where that quotient overflows.
RAPT_SHARED uint8_t quantize_value(float value, float scale, Element element) {
  const bool keeps_its_code = value == 0 || magnitude_bits(value) >= kInfinityBits;
  return round_to_float8(keeps_its_code ? value : clamp(value / scale, -FLT_MAX, FLT_MAX), element);
}

// Whether saturating would cost a finite value more than rounding ever does.
RAPT_SHARED bool clips(float value, float scale, Element element) {
  const uint32_t limit = magnitude_bits(largest_float8(element) * (17.0F / 16) * scale);
  return magnitude_bits(value) < kInfinityBits && magnitude_bits(value) > limit;
}

// 2^(code - 127), or NaN for 255. Both ends need the top bit of float32's fraction.
RAPT_SHARED constexpr uint32_t e8m0_bits(uint8_t code) {
  return uint32_t{code} << 23 | (code == 0 || code == 255 ? 0x400000U : 0U);
}

RAPT_SHARED float widen_e8m0(uint8_t code) { return float_of(e8m0_bits(code)); }

// The E8M0 scale of a block whose largest finite magnitude is `top`.
RAPT_SHARED uint8_t block_scale(float top, Element element, Rounding rounding) {
  const auto have = static_cast<int32_t>(bits_of(top));
  const auto limit = static_cast<int32_t>(bits_of(largest_float8(element)));
  const bool would_clip = (have & 0x7FFFFF) > (limit & 0x7FFFFF);
  const int32_t floor = (have >> 23) - (limit >> 23) + 127;
  return static_cast<uint8_t>(greater(floor + (rounding == Rounding::up && would_clip ? 1 : 0), 0));
}

// The float32 scale of values whose largest finite magnitude is `top`.
RAPT_SHARED float head_scale(float top, Element element) {
  return top == 0 ? 1.0F : greater(top / (largest_float8(element) / kHeadroom), FLT_MIN);
}

}  // namespace rapt::core
