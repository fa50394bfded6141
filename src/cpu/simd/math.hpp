// The exponential and the hyperbolic tangent, in vectors.
#pragma once

#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

// exp(x) = power * (kOne + fraction * slope) for x <= 0, where power is a power of two or 0.
// One vector's steps are a long chain, and a core overlaps chains well only if their steps
// alternate.
template <class S, int kCount>
struct Exponentials {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr bool kSingle = sizeof(Real) == 4;

  // At 2^-kZeroAt the power's exponent field is 0, and so is the result. That is far enough above
  // the subnormal numbers, which are slow on many CPUs, that an element of P times one of V is
  // seldom one.
  static constexpr int kZeroAt = kSingle ? 100 : 924;
  static constexpr Real kOne = kSingle ? 0x1p27 : 0x1p99;  // makes up for that lower bias

  Vec power[kCount], fraction[kCount], slope[kCount];

  RAPT_SHARED explicit Exponentials(const Vec* x) {
    const Vec log2e = S::splat(static_cast<Real>(1 / kLn2));
    // Adding this rounds to a whole number, and leaves it as a biased exponent in the low bits.
    const Vec rounder = S::splat(static_cast<Real>((kSingle ? 0x1.8p23 : 0x1.8p52) + kZeroAt));
    each([&](int at) RAPT_INLINED {
      fraction[at] = S::max(S::splat(static_cast<Real>(-kZeroAt * kLn2)), x[at]);
      power[at] = S::mul_add(fraction[at], log2e, rounder);
    });
    each([&](int at) RAPT_INLINED {
      fraction[at] = S::mul_add(fraction[at], log2e, rounder - power[at]);
      power[at] = S::from_bits(S::bits(power[at]) << (kSingle ? 23 : 52));
    });
    sum_terms_from<0>();
  }

  template <class Step>
  RAPT_SHARED static void each(const Step& step) {
#pragma GCC unroll 8
    for (int at = 0; at < kCount; ++at) step(at);
  }

 private:
  static constexpr double kLn2 = 0.6931471805599453;
  static constexpr int kTerms = kSingle ? 5 : 12;

  // Of (2^f - 1) / f for |f| <= 1/2: a minimax fit with relative error 4.4e-7, or Taylor's series.
  static constexpr Real coefficient(int term) {
    constexpr float kFit[] = {0.6931471F, 0.24022351F, 0.055505004F, 0.009666245F, 0.0013333538F};
    if (kSingle) return kFit[term];
    double value = 1;
    for (int factor = 1; factor <= term + 1; ++factor) value = value * kLn2 / factor;
    return static_cast<Real>(value);
  }

  template <int kTerm>
  RAPT_SHARED void sum_terms_from() {
    constexpr bool kLast = kTerm == kTerms - 1;
    constexpr Real kCoefficient = coefficient(kTerm) * kOne;
    if constexpr (!kLast) sum_terms_from<kTerm + 1>();
    const Vec term = S::splat(kCoefficient);
    each([&](int at) RAPT_INLINED {
      slope[at] = kLast ? term : S::mul_add(fraction[at], slope[at], term);
    });
  }
};

// For x <= 0. Exactly 1 at 0 and 0 at -inf, and keeps a NaN.
template <class S, int kCount>
RAPT_SHARED void exponentiate(typename S::Vec (&x)[kCount]) {
  using Parts = Exponentials<S, kCount>;
  const Parts parts(x);
  Parts::each([&](int at) RAPT_INLINED {
    x[at] = S::mul_add(parts.fraction[at], parts.slope[at], S::splat(Parts::kOne));
  });
  Parts::each([&](int at) RAPT_INLINED { x[at] *= parts.power[at]; });
}

template <class S>
RAPT_SHARED typename S::Vec exp_of(typename S::Vec x) {
  typename S::Vec alone[] = {x};
  exponentiate<S>(alone);
  return alone[0];
}

// Replaces `count` vectors, `stride` apart, with P = exp(score - row_max), and returns their sum.
template <class S, int kAbreast = 3>
RAPT_SHARED typename S::Vec to_probabilities(typename S::Real* scores, int64_t count,
                                             int64_t stride, typename S::Vec row_max) {
  typename S::Vec sum{};
  for (; count >= kAbreast; count -= kAbreast, scores += kAbreast * stride) {
    typename S::Vec p[kAbreast];
#pragma GCC unroll 8
    for (int at = 0; at < kAbreast; ++at) p[at] = S::load(scores + at * stride) - row_max;
    exponentiate<S>(p);
#pragma GCC unroll 8
    for (int at = 0; at < kAbreast; ++at) {
      S::store(scores + at * stride, p[at]);
      sum += p[at];
    }
  }
  if constexpr (kAbreast > 1) sum += to_probabilities<S, 1>(scores, count, stride, row_max);
  return sum;
}

// Through exp(x) - 1, so that small arguments keep their relative accuracy under a large softcap.
template <class S>
RAPT_SHARED typename S::Vec tanh_of(typename S::Vec x) {
  using Parts = Exponentials<S, 1>;
  const auto sign = S::bits(x) & S::bits(S::splat(-0.0));
  const auto exponent = S::from_bits(S::bits(x + x) | S::bits(S::splat(-0.0)));
  const Parts parts(&exponent);
  const auto less_one = S::mul_add(parts.power[0], parts.fraction[0] * parts.slope[0],
                                   S::mul_add(parts.power[0], S::splat(Parts::kOne), S::splat(-1)));
  return S::from_bits(S::bits((0 - less_one) / (less_one + 2)) | sign);
}

}  // namespace rapt::cpu
