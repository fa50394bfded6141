// Conversions between pairs of 8-bit and 16-bit elements.
#pragma once

#include "cuda/ptx/math.cuh"

namespace rapt::cuda::ptx {

inline constexpr uint32_t kUnitScale = 127;  // the E8M0 byte of 1

template <core::Element E>
RAPT_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kMinusZeros = 0x80008000;
  if constexpr (E == core::Element::bf16)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kMinusZeros));
  else
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two E8M0 bytes as bfloat16. Byte 0 is a subnormal, and infinity times 0 makes 255 a NaN.
RAPT_DEVICE uint32_t scales_in_bf16(uint32_t low, uint32_t high) {
  uint32_t pair = low * 0x80 + high * 0x800000;
  asm("max.bf16x2 %0, %0, %1; fma.rn.bf16x2 %0, %0, %2, %0;"
      : "+r"(pair)
      : "r"(0x00400040), "r"(0));
  return pair;
}

// Two e4m3 values, each in the high byte of 16 bits, as float16 values 256 times too small.
RAPT_SHARED constexpr uint32_t e4m3_in_f16_fields(uint32_t fp8) {
  const uint32_t magnitudes = fp8 >> 1 & 0x3F803F80;
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
  return (fp8 & 0x80008000) | magnitudes | nans;
}
static_assert(e4m3_in_f16_fields(0xFF007E00) == 0xFF803F00);  // -NaN, 448
static_assert(e4m3_in_f16_fields(0x81007F00) == 0x80807F80);  // -2^-9, NaN

// Pair 0 or 1 of four FP8 values, as float16, which holds each exactly.
template <core::Element Fp8>
RAPT_DEVICE uint32_t fp8_to_f16(uint32_t fp8, int pair) {
  static_assert(Fp8 == core::Element::e4m3 || Fp8 == core::Element::e5m2, "no conversion yet");
  const uint32_t in_high_bytes = __byte_perm(fp8, 0, pair == 0 ? 0x1404 : 0x3424);
  if constexpr (Fp8 == core::Element::e5m2) return in_high_bytes;
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  if (pair == 0)
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, a;}"
        : "=r"(halves)
        : "r"(fp8));
  else
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, b;}"
        : "=r"(halves)
        : "r"(fp8));
  return halves;
#else
  constexpr uint32_t kPairOf256 = 0x5C005C00;
  return multiply_pairs<core::Element::f16>(e4m3_in_f16_fields(in_high_bytes), kPairOf256);
#endif
}

RAPT_DEVICE float2 unpack_f16(uint32_t pair) {
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

// Drops the bits that bfloat16 has no room for.
RAPT_DEVICE uint32_t truncate_to_bf16(float2 pair) {
  return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
}

// The same as bfloat16, which is exact too.
template <core::Element Fp8>
RAPT_DEVICE uint32_t fp8_to_bf16(uint32_t fp8, int pair) {
  return truncate_to_bf16(unpack_f16(fp8_to_f16<Fp8>(fp8, pair)));
}

// What truncate_to_bf16 dropped. It is 0 beside an infinity or a NaN.
RAPT_DEVICE uint32_t rest_in_bf16(float2 pair) {
  const auto rest = [](float x) {
    const float dropped = x - __uint_as_float(__float_as_uint(x) & 0xFFFF0000);
    return dropped == dropped ? dropped : 0;
  };
  return pack<core::Element::bf16>(rest(pair.x), rest(pair.y));
}

// Four float16 values as e4m3. Needs sm_89.
RAPT_DEVICE uint32_t f16_to_e4m3(uint32_t low_pair, uint32_t high_pair) {
  uint32_t fp8;
  asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2;"
      " mov.b32 %0, {a, b};}"
      : "=r"(fp8)
      : "r"(low_pair), "r"(high_pair));
  return fp8;
}

}  // namespace rapt::cuda::ptx
