// Every 16-bit pattern, and every rounding boundary between two of them.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/formats/elements.hpp"

namespace rapt::core {
namespace {

struct Case {
  const char* name;
  Element element;
  int fraction_bits;
  float (*widen)(uint16_t);
  uint16_t (*round)(float);

  [[nodiscard]] int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  // By IEEE 754's definition. Infinity's bits give the power of two that follows the largest
  // value.
  [[nodiscard]] double magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - (exponent << fraction_bits);
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
    return std::ldexp(significand, greater(exponent, 1) - bias - fraction_bits);
  }
};

class Formats : public testing::TestWithParam<Case> {};

TEST_P(Formats, WidensEveryBitPattern) {
  const Case& format = GetParam();
  for (int bits = 0; bits < 0x10000; ++bits) {
    const float value = format.widen(static_cast<uint16_t>(bits));
    const int positive = bits & 0x7FFF;
    ASSERT_EQ(std::signbit(value), bits != positive) << bits;
    ASSERT_EQ(std::isnan(value), positive > format.infinity()) << bits;
    ASSERT_EQ(std::isinf(value), positive == format.infinity()) << bits;
    ASSERT_TRUE(!std::isfinite(value) || std::abs(value) == format.magnitude(positive)) << bits;
  }
}

TEST_P(Formats, RoundsToNearestAndTiesToEven) {
  const Case& format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    const auto exact = static_cast<float>(format.magnitude(bits));
    const auto tie = static_cast<float>((format.magnitude(bits) + format.magnitude(bits + 1)) / 2);
    for (const float sign : {1.0F, -1.0F}) {
      const int below = bits | (sign < 0 ? 0x8000 : 0);
      ASSERT_EQ(format.round(sign * exact), below);
      ASSERT_EQ(format.round(sign * std::nextafter(tie, 0.0F)), below);
      ASSERT_EQ(format.round(sign * tie), below + bits % 2);
      ASSERT_EQ(format.round(sign * std::nextafter(tie, INFINITY)), below + 1);
    }
  }
}

TEST_P(Formats, KeepsInfinitiesAndNans) {
  const Case& format = GetParam();
  EXPECT_EQ(format.round(std::numeric_limits<float>::max()), format.infinity());
  EXPECT_EQ(format.round(-INFINITY), format.infinity() | 0x8000);
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU})
    EXPECT_TRUE(std::isnan(format.widen(format.round(std::bit_cast<float>(nan))))) << nan;
}

TEST_P(Formats, StoresWhatItLoads) {
  const Case& format = GetParam();
  std::vector<uint16_t> patterns(format.infinity() + 1);
  std::iota(patterns.begin(), patterns.end(), 0);
  std::vector<uint16_t> copies(patterns.size());
  for (const uint16_t bits : patterns)
    store_real(copies.data(), format.element, bits,
               load_real<double>(patterns.data(), format.element, bits));
  EXPECT_EQ(copies, patterns);
}

INSTANTIATE_TEST_SUITE_P(Core, Formats,
                         testing::Values(Case{"f16", Element::f16, 10, widen_f16, round_to_f16},
                                         Case{"bf16", Element::bf16, 7, widen_bf16, round_to_bf16}),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace rapt::core
