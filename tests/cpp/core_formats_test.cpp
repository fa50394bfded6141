// Every 16-bit code, and every rounding boundary between two of them.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/formats/elements.hpp"

namespace rapt::core {
namespace {

struct Format {
  const char* name;
  Element element;
  int fraction_bits;
  float (*widen)(uint16_t);
  uint16_t (*round)(float);

  [[nodiscard]] int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  // By IEEE 754's definition. Infinity's code gives the power of two that follows the largest
  // value.
  [[nodiscard]] double magnitude(int code) const {
    const int exponent = code >> fraction_bits;
    const int fraction = code - (exponent << fraction_bits);
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
    return std::ldexp(significand, greater(exponent, 1) - bias - fraction_bits);
  }
};

class Formats : public testing::TestWithParam<Format> {};

TEST_P(Formats, WidensEveryCode) {
  const Format& format = GetParam();
  for (int code = 0; code < 0x10000; ++code) {
    const float value = format.widen(static_cast<uint16_t>(code));
    const int positive = code & 0x7FFF;
    ASSERT_EQ(std::signbit(value), code != positive) << code;
    ASSERT_EQ(std::isnan(value), positive > format.infinity()) << code;
    ASSERT_EQ(std::isinf(value), positive == format.infinity()) << code;
    ASSERT_TRUE(!std::isfinite(value) || std::abs(value) == format.magnitude(positive)) << code;
  }
}

TEST_P(Formats, RoundsToNearestAndTiesToEven) {
  const Format& format = GetParam();
  for (int code = 0; code < format.infinity(); ++code) {
    const auto exact = static_cast<float>(format.magnitude(code));
    const auto tie = static_cast<float>((format.magnitude(code) + format.magnitude(code + 1)) / 2);
    for (const float sign : {1.0F, -1.0F}) {
      const int below = code | (sign < 0 ? 0x8000 : 0);
      ASSERT_EQ(format.round(sign * exact), below);
      ASSERT_EQ(format.round(sign * std::nextafter(tie, 0.0F)), below);
      ASSERT_EQ(format.round(sign * tie), below + code % 2);
      ASSERT_EQ(format.round(sign * std::nextafter(tie, INFINITY)), below + 1);
    }
  }
}

TEST_P(Formats, KeepsInfinitiesAndNans) {
  const Format& format = GetParam();
  EXPECT_EQ(format.round(std::numeric_limits<float>::max()), format.infinity());
  EXPECT_EQ(format.round(-INFINITY), format.infinity() | 0x8000);
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU})
    EXPECT_TRUE(std::isnan(format.widen(format.round(std::bit_cast<float>(nan))))) << nan;
}

TEST_P(Formats, StoresWhatItLoads) {
  const Format& format = GetParam();
  std::vector<uint16_t> codes(format.infinity() + 1);
  std::iota(codes.begin(), codes.end(), 0);
  std::vector<uint16_t> copies(codes.size());
  for (const uint16_t code : codes)
    store_real(copies.data(), format.element, code,
               load_real<double>(codes.data(), format.element, code));
  EXPECT_EQ(copies, codes);
}

INSTANTIATE_TEST_SUITE_P(Core, Formats,
                         testing::Values(Format{"f16", Element::f16, 10, widen_f16, round_to_f16},
                                         Format{"bf16", Element::bf16, 7, widen_bf16,
                                                round_to_bf16}),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace rapt::core
