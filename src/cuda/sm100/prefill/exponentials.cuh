// Turns 32 scores of a row into P. The special-function unit takes as long for a tile's exp2 as the
// tensor cores take for its 16-bit matmuls, so every fourth pair goes to the ordinary cores.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ptx/math.cuh"
#include "cuda/sm100/prefill/instructions.cuh"

namespace rapt::cuda::sm100 {

inline constexpr int kBlockKeys = 32;

RAPT_DEVICE float2 twice(float value) { return {value, value}; }

// Within 1.1e-4 of exp2, for x below 127. It is exact at integers, 0 for -inf, and NaN for NaN.
RAPT_DEVICE float2 polynomial_exp2(float2 x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // leaves a biased exponent in a sum's low bits
  const auto raise = [](float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(-127.F));
    return value;
  };
  const auto power = [](float sum) { return __uint_as_float(__float_as_uint(sum) << 23); };
  x = {raise(x.x), raise(x.y)};
  const float2 sum = chip::add(x, twice(kRounder));
  const float2 fraction = chip::add(x, chip::fma(sum, twice(-1), twice(kRounder)));
  float2 value = chip::fma(fraction, twice(0.055008909F), twice(0.242211178F));
  value = chip::fma(value, fraction, twice(0.693282954F));
  value = chip::fma(value, fraction, twice(1));
  return chip::multiply(value, {power(sum.x), power(sum.y)});
}

// Stores exp2(score * scale - offset) as elements of type E. Returns their sum before rounding, in
// two parts.
template <core::Element E>
RAPT_DEVICE float2 store_p_block(uint32_t address, const float* scores, float scale, float offset) {
  constexpr int kInWord = E == core::Element::e4m3 ? 4 : 2;
  float2 p[kBlockKeys / 2];
  float2 sum;
#pragma unroll
  for (int i = 0; i < kBlockKeys / 2; ++i) {
    const float2 x = chip::fma({scores[2 * i], scores[2 * i + 1]}, twice(scale), twice(-offset));
    p[i] = i % 4 == 3 ? polynomial_exp2(x) : float2{ptx::exp2(x.x), ptx::exp2(x.y)};
    sum = i == 0 ? p[i] : chip::add(sum, p[i]);
  }
  uint32_t words[kBlockKeys / kInWord];
#pragma unroll
  for (int i = 0; i < kBlockKeys / kInWord; ++i) {
    if constexpr (kInWord == 4)
      words[i] =
          __nv_fp8x4_e4m3(float4{p[2 * i].x, p[2 * i].y, p[2 * i + 1].x, p[2 * i + 1].y}).__x;
    else
      words[i] = ptx::pack<E>(p[i].x, p[i].y);
  }
  tcgen05::store(address, words);
  return sum;
}

}  // namespace rapt::cuda::sm100
