// The bits of float32, and its conversions to and from the two 16-bit types.
#pragma once

#include <bit>
#include <cmath>

#include "core/portable.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace rapt::core {

inline constexpr uint32_t kFloatMantissaBits = 23;
inline constexpr uint32_t kFloatBias = 127;
inline constexpr uint32_t kInfinityBits = 0x7F800000;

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

RAPT_SHARED float widen_bf16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(uint32_t{bits} << 16);
#else
  return std::bit_cast<float>(uint32_t{bits} << 16);
#endif
}

RAPT_SHARED uint16_t round_to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
}

RAPT_SHARED float widen_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  uint32_t wide = (magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000 : 0x38000000);
  if (magnitude < 0x400) wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | wide);
#endif
}

RAPT_SHARED uint16_t round_to_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t narrow = 0;
  if (magnitude >= 0x47800000) {
    narrow = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (magnitude < 0x38800000) {
    // Beside 0.5, one unit in float32's last place is float16's subnormal step.
    narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
  } else {
    narrow = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | narrow);
#endif
}

}  // namespace rapt::core
