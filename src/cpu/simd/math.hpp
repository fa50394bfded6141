// The exponential and the hyperbolic tangent, in vectors.
#pragma once

#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

// exp(x) = power * (1 + fraction * slope), where power is a power of two.
template <class S>
struct Exponential {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr bool kSingle = sizeof(Real) == 4;

  // Below this the parts are not valid. It is far enough above the subnormal numbers, which are
  // slow on many CPUs, that a weight times a value is seldom one.
  static constexpr Real kLeast = kSingle ? -69 : -640;

  Vec power, fraction, slope;

  RAPT_SHARED explicit Exponential(Vec x) {
    const Vec log2e = S::splat(static_cast<Real>(1.4426950408889634));
    // Adding this rounds to a whole number, and leaves that number's biased exponent in the low
    // bits.
    const Vec rounder = S::splat(static_cast<Real>(kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023));
    const Vec shifted = S::mul_add(x, log2e, rounder);
    power = S::from_bits(S::bits(shifted) << (kSingle ? 23 : 52));
    fraction = S::mul_add(x, log2e, rounder - shifted);
    if constexpr (kSingle) {
      // The minimax fit of (2^f - 1) / f for |f| <= 1/2: relative error 4.4e-7.
      slope = S::mul_add(fraction, S::splat(0.0013333538F), S::splat(0.009666245F));
      slope = S::mul_add(fraction, slope, S::splat(0.055505004F));
      slope = S::mul_add(fraction, slope, S::splat(0.24022351F));
      slope = S::mul_add(fraction, slope, S::splat(0.6931471F));
    } else {
      slope = taylor_from<1>(1);
    }
  }

 private:
  template <int kTerm>
  RAPT_SHARED Vec taylor_from(Real previous) const {
    const Real coefficient = previous * 0.6931471805599453 / kTerm;
    if constexpr (kTerm == 12) {
      return S::splat(coefficient);
    } else {
      return S::mul_add(fraction, taylor_from<kTerm + 1>(coefficient), S::splat(coefficient));
    }
  }
};

// For x <= 0. Exactly 1 at 0 and 0 at -inf, and keeps a NaN.
template <class S>
RAPT_SHARED typename S::Vec exp_of(typename S::Vec x) {
  const Exponential<S> parts(x);
  const auto value = parts.power * S::mul_add(parts.fraction, parts.slope, S::splat(1));
  return x < Exponential<S>::kLeast ? S::splat(0) : value;
}

// Through exp(x) - 1, so that small arguments keep their relative accuracy under a large softcap.
template <class S>
RAPT_SHARED typename S::Vec tanh_of(typename S::Vec x) {
  const auto sign = S::bits(x) & S::bits(S::splat(-0.0));
  const auto negative = S::from_bits(S::bits(x) | S::bits(S::splat(-0.0)));
  const Exponential<S> parts(S::max(S::splat(Exponential<S>::kLeast), negative + negative));
  const auto less_one = S::mul_add(parts.power, parts.fraction * parts.slope, parts.power - 1);
  return S::from_bits(S::bits((0 - less_one) / (less_one + 2)) | sign);
}

}  // namespace rapt::cpu
