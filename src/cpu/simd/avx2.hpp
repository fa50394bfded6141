// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

struct Avx2 {
  static constexpr int kBytes = 32;
  static constexpr int kRegisters = 16;
  using Floats = Vector<float, 8>;
  using Doubles = Vector<double, 4>;
  using Bits = Vector<uint32_t, 8>;
  using Bits16 = Vector<uint16_t, 16>;

  RAPT_SHARED static Floats mul_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
  }
  RAPT_SHARED static Doubles mul_add(Doubles a, Doubles b, Doubles c) {
    return _mm256_fmadd_pd(a, b, c);
  }
  RAPT_SHARED static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  RAPT_SHARED static Doubles max(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }

  // A broadcasting load and one shuffle, where widening and shifting would be two operations.
  RAPT_SHARED static Floats load_bf16(const void* from) {
    const __m256i to_high_halves =
        _mm256_setr_epi32(0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF, 0x0908FFFF, 0x0B0AFFFF,
                          0x0D0CFFFF, 0x0F0EFFFF);
    const __m256i twice =
        _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, to_high_halves));
  }

  RAPT_SHARED static Floats load_f16(const void* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  }

  RAPT_SHARED static Bits16 load_signed_bytes(const void* from) {
    return __builtin_bit_cast(Bits16, _mm256_cvtepi8_epi16(read<__m128i>(from)));
  }

  RAPT_SHARED static Bits load_bytes(const void* from) {
    return __builtin_bit_cast(
        Bits, _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
  }

  RAPT_SHARED static void store_f16(void* to, Floats value) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace rapt::cpu
