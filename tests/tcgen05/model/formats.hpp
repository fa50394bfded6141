// Bit fields, and the values of the narrow floats.
#pragma once

#include <cstring>

#include "tcgen05/model/fault.hpp"

namespace tcgen05_model {

enum class Format : uint8_t { float16, bfloat16, e4m3, e5m2 };

MODEL_INLINE uint32_t field(uint64_t word, uint32_t from, uint32_t bits) {
  return static_cast<uint32_t>(word >> from) & ((1U << bits) - 1);
}

template <class To, class From>
MODEL_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

MODEL_INLINE float value_of(Format format, uint32_t bits) {
  if (format == Format::bfloat16) return same_bits<float>(bits << 16);
  if (format == Format::e5m2) bits <<= 8;  // it is the high byte of a float16
  const bool e4m3 = format == Format::e4m3;
  const uint32_t fraction_bits = e4m3 ? 3 : 10, exponent_bits = e4m3 ? 4 : 5, bias = e4m3 ? 7 : 15;
  const uint32_t fraction = field(bits, 0, fraction_bits);
  const uint32_t exponent = field(bits, fraction_bits, exponent_bits);
  const uint32_t sign = field(bits, fraction_bits + exponent_bits, 1) << 31;
  if (e4m3 ? (bits & 0x7F) == 0x7F : exponent == 31)
    return same_bits<float>(sign | 0x7F800000 | fraction << (23 - fraction_bits));
  const uint32_t whole = exponent != 0 ? fraction | 1U << fraction_bits : fraction;
  const uint32_t unit = (exponent != 0 ? exponent : 1) + 127 - bias - fraction_bits;
  return static_cast<float>(whole) * same_bits<float>(sign | unit << 23);
}

}  // namespace tcgen05_model
