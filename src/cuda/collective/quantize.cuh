// Writing results as e4m3, in the forms of runtime/quantized_out.hpp. It gives what
// core::quantize_block does, except that a multiplication stands for the division.
#pragma once

#include <cfloat>

#include "core/formats/scales.hpp"
#include "cuda/ptx/gather.cuh"
#include "cuda/ptx/hints.cuh"
#include "cuda/ptx/quantize.cuh"

namespace rapt::cuda {

// Unlike core::is_quantized, it reads a field that the other epilogues need too.
RAPT_DEVICE bool is_e4m3(const core::View& out) {
  return ptx::kPacksE4m3 && out.element == core::Element::e4m3;
}

// An infinity becomes NaN, which neither saturates nor changes a block's scale.
RAPT_DEVICE float finite_or_nan(float value) { return fmaf(value, 0, value); }

RAPT_DEVICE const float* head_scale_of(const core::Operand& out, int32_t sequence, int32_t head) {
  return static_cast<const float*>(out.scales.data) + out.scales.offset(sequence, head, 0);
}

// A cold load would otherwise be the last thing that a short call waits for. With more than one
// thread of a CTA, the prefetches queue for microseconds.
RAPT_DEVICE void prefetch_head_scale(const core::Operand& out, int32_t sequence, int32_t head) {
  if (ptx::kPacksE4m3 && out.scaling == core::Scaling::per_head && threadIdx.x == 0)
    ptx::prefetch_to_l1(head_scale_of(out, sequence, head));
}

// It is finite, so that zeros stay zeros under any scale but NaN.
RAPT_DEVICE float divide_by_scale(float factor, float scale) {
  return factor == 0 ? 0 : core::clamp(__fdividef(factor, scale), -FLT_MAX, FLT_MAX);
}

// The MXFP8 scales of two blocks, by core::block_scale's rule for rounding up. Each half of a word
// has a float's exponent field, so one shuffle serves both.
class ScalePair {
 public:
  RAPT_DEVICE ScalePair(float first_amax, float second_amax) {
    bits_ = __byte_perm(carried(first_amax), carried(second_amax), 0x7632) & kFields;
    bits_ = __vmaxu2(bits_, in_both(kLimitExponent));
  }

  // With the lane that has other columns of the same blocks.
  RAPT_DEVICE void join(uint32_t lanes, int distance) {
    bits_ = __vmaxu2(bits_, __shfl_xor_sync(lanes, bits_, distance));
  }

  RAPT_DEVICE uint8_t byte(int half) const { return (bits_ >> (7 + 16 * half)) - kLimitExponent; }

  RAPT_DEVICE float reciprocal(int half) const {
    const uint32_t both = in_both(2 * core::kFloatBias + kLimitExponent) - bits_;
    return __uint_as_float(half == 0 ? both << 16 : both & 0xFFFF0000);
  }

 private:
  static constexpr uint32_t kFields = 0x7F807F80;
  static constexpr uint32_t kLimitExponent = 8;  // 448 is 1.75 * 2^8

  static RAPT_DEVICE constexpr uint32_t in_both(uint32_t exponent) { return exponent * 0x00800080; }
  // A mantissa above 1.75 carries into the exponent.
  static RAPT_DEVICE uint32_t carried(float amax) { return __float_as_uint(amax) + 0x1FFFFF; }

  uint32_t bits_;
};

// Where a thread has vectors of four columns, so many threads have one block.
inline constexpr int kVecsInBlock = core::kScaleBlock / 4;

// Writes values * factor, which are Vecs vectors of a row from number `vec`, each in a block of its
// own. For MXFP8 a block's threads call this together. They are `spacing` lanes apart: 1, 2 or 4.
template <int Vecs>
RAPT_DEVICE void store_e4m3_vecs(const core::Operand& out, int32_t dim, int32_t sequence,
                                 int32_t head, int64_t token, int vec,
                                 const float (&unchecked)[4 * Vecs], float factor, int spacing) {
  const auto exists = [&](int n) { return 4 * (vec + n * kVecsInBlock) < dim; };
  float values[4 * Vecs];
#pragma unroll
  for (int i = 0; i < 4 * Vecs; ++i) values[i] = finite_or_nan(unchecked[i]);
  float factors[Vecs];
  if (out.scaling == core::Scaling::per_head) {
    if (exists(0)) factor = divide_by_scale(factor, *head_scale_of(out, sequence, head));
#pragma unroll
    for (float& each : factors) each = factor;
  } else {
    const uint32_t lanes = (spacing == 1   ? 0xFF
                            : spacing == 2 ? 0x5555
                                           : 0x11111111)
                           << (lane_id() & -(kVecsInBlock * spacing));
    const auto amax = [&](int n) {
      const float* own = values + 4 * min(n, Vecs - 1);
      return factor *
             fmaxf(fmaxf(fabsf(own[0]), fabsf(own[1])), fmaxf(fabsf(own[2]), fabsf(own[3])));
    };
    uint8_t* scales = static_cast<uint8_t*>(out.scales.data) +
                      out.scales.offset(sequence, head, token) +
                      static_cast<uint32_t>(vec) / kVecsInBlock;
#pragma unroll
    for (int first = 0; first < Vecs; first += 2) {
      ScalePair pair(amax(first), amax(first + 1));
#pragma unroll
      for (int step = 1; step < kVecsInBlock; step *= 2) pair.join(lanes, step * spacing);
#pragma unroll
      for (int n = first; n < min(first + 2, Vecs); ++n) {
        factors[n] = factor * pair.reciprocal(n % 2);
        if (exists(n) & (vec % kVecsInBlock == 0)) scales[n] = pair.byte(n % 2);
      }
    }
  }
  uint32_t* to = reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(out.data) +
                                             out.offset(sequence, head, token)) +
                 vec;
#pragma unroll
  for (int n = 0; n < Vecs; ++n) {
    const auto scaled = [&](int i) { return values[4 * n + i] * factors[n]; };
    // Packed under the condition, each word would hold a register throughout decode's main loop.
    const int bytes = hint::no_hoist(ptx::pack_e4m3(scaled(0), scaled(1), scaled(2), scaled(3)));
    if (exists(n)) to[n * kVecsInBlock] = bytes;
  }
}

}  // namespace rapt::cuda
