// AVX-512 (F, BW, DQ and VL), and its bfloat16 dot products.
#pragma once

// GCC 12 mistakes the unused operand of its own unmasked intrinsics for an error.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

struct Avx512 {
  static constexpr int kBytes = 64;
  static constexpr int kRegisters = 32;
  using Floats = Vector<float, 16>;
  using FewFloats = Vector<float, 8>;
  using Doubles = Vector<double, 8>;
  using Bits = Vector<uint32_t, 16>;
  using Bits16 = Vector<uint16_t, 32>;

  RAPT_SHARED static Floats mul_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
  }
  RAPT_SHARED static FewFloats mul_add(FewFloats a, FewFloats b, FewFloats c) {
    return _mm256_fmadd_ps(a, b, c);
  }
  RAPT_SHARED static Doubles mul_add(Doubles a, Doubles b, Doubles c) {
    return _mm512_fmadd_pd(a, b, c);
  }
  RAPT_SHARED static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  RAPT_SHARED static Doubles max(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }

  // The high half is undefined.
  RAPT_SHARED static Floats whole_of(FewFloats low) { return _mm512_castps256_ps512(low); }

  RAPT_SHARED static Floats load_bf16(const void* from) {
    const __m256i halves = _mm256_loadu_si256(static_cast<const __m256i*>(from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
  }

  RAPT_SHARED static Floats load_f16(const void* from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
  }

  RAPT_SHARED static Bits16 load_signed_bytes(const void* from) {
    return __builtin_bit_cast(Bits16, _mm512_cvtepi8_epi16(read<__m256i>(from)));
  }

  RAPT_SHARED static Bits load_bytes(const void* from) {
    return __builtin_bit_cast(Bits, _mm512_cvtepu8_epi32(read<__m128i>(from)));
  }

  RAPT_SHARED static void store_f16(void* to, Floats value) {
    _mm256_storeu_si256(static_cast<__m256i*>(to),
                        _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

#ifdef __AVX512BF16__
struct Avx512Bf16 : Avx512 {
  RAPT_SHARED static Floats dot_pairs(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }
  RAPT_SHARED static FewFloats dot_pairs(FewFloats a, FewFloats b, FewFloats sum) {
    return _mm256_dpbf16_ps(sum, __builtin_bit_cast(__m256bh, a), __builtin_bit_cast(__m256bh, b));
  }

  // Each lane gets one bfloat16 from either address.
  RAPT_SHARED static Floats load_pairs(const void* low, const void* high) {
    constexpr Bits16 kInTurn{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                             8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const __m512i both =
        _mm512_inserti64x4(_mm512_castsi256_si512(read<__m256i>(low)), read<__m256i>(high), 1);
    return _mm512_castsi512_ps(
        _mm512_permutexvar_epi16(__builtin_bit_cast(__m512i, kInTurn), both));
  }
};
#endif

}  // namespace rapt::cpu
