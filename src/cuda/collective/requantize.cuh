// Requantising: shifting e4m3 values from their block's scale to a larger one that many share.
#pragma once

#include "cuda/ptx/convert.cuh"

namespace rapt::cuda {

// The float16 factors for two E8M0 bytes, each in 16 bits of `scales` and at most `common`. They
// are made 2^9 too large and then lowered, which reaches the subnormals that take even 448 to 0.
RAPT_DEVICE uint32_t requantizing_factors(uint32_t scales, uint32_t common) {
  constexpr uint32_t kBoth = 0x10001;
  constexpr uint32_t kBias = 15;
  constexpr uint32_t kLift = 9;
  constexpr uint32_t kFractionBits = 10;
  const uint32_t exponents =
      __vmaxu2(scales + (kBias + kLift) * kBoth, common * kBoth) - common * kBoth;
  return ptx::multiply_pairs<core::Element::f16>(exponents << kFractionBits,
                                                 (kBias - kLift) * kBoth << kFractionBits);
}

// Four values, with the factors of each two. What lies below 2^-10 of the new scale is lost.
RAPT_DEVICE uint32_t requantize(uint32_t fp8, uint32_t low_factors, uint32_t high_factors) {
  const auto pair = [fp8](int which, uint32_t factors) {
    return ptx::multiply_pairs<core::Element::f16>(ptx::fp8_to_f16<core::Element::e4m3>(fp8, which),
                                                   factors);
  };
  return ptx::f16_to_e4m3(pair(0, low_factors), pair(1, high_factors));
}

}  // namespace rapt::cuda
