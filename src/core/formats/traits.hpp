// One traits type for each element format, and the list of them that run-time switches follow.
// A new format is an entry in the list and a specialisation of Format.
#pragma once

#include "core/formats/float_bits.hpp"

namespace rapt::core {

#define RAPT_FORMATS(FORMAT) \
  FORMAT(f64)                \
  FORMAT(f32) FORMAT(f16) FORMAT(bf16) FORMAT(e4m3) FORMAT(e5m2) FORMAT(boolean) FORMAT(e8m0)

#define RAPT_ENUMERATOR(id) id,
enum class Element : uint8_t { RAPT_FORMATS(RAPT_ENUMERATOR) };
#undef RAPT_ENUMERATOR

enum class FormatKind : uint8_t {
  real,       // holds values as they are
  quantized,  // holds values that a scale multiplies
  auxiliary,  // holds a mask or scales
};

// `kTypeCode` is DLPack's, which with the width makes the C ABI's dtype.
template <Element kId, FormatKind kOfKind, class StoredAs, int kTypeCode>
struct BasicFormat {
  using Stored = StoredAs;
  static constexpr Element kElement = kId;
  static constexpr FormatKind kKind = kOfKind;
  static constexpr int kBits = 8 * sizeof(Stored);
  static constexpr int kDlpackCode = kTypeCode;
};

// `widen` gives a stored element's value exactly. `round` goes back, to the nearest.
template <Element>
struct Format;

template <>
struct Format<Element::f64> : BasicFormat<Element::f64, FormatKind::real, double, 2> {
  static constexpr const char* kName = "float64";
  RAPT_SHARED static double widen(double stored) { return stored; }
  RAPT_SHARED static double round(double value) { return value; }
};

template <>
struct Format<Element::f32> : BasicFormat<Element::f32, FormatKind::real, float, 2> {
  static constexpr const char* kName = "float32";
  RAPT_SHARED static float widen(float stored) { return stored; }
  RAPT_SHARED static float round(float value) { return value; }
};

template <>
struct Format<Element::f16> : BasicFormat<Element::f16, FormatKind::real, uint16_t, 2> {
  static constexpr const char* kName = "float16";
  RAPT_SHARED static float widen(uint16_t bits) { return widen_f16(bits); }
  RAPT_SHARED static uint16_t round(float value) { return round_to_f16(value); }
};

template <>
struct Format<Element::bf16> : BasicFormat<Element::bf16, FormatKind::real, uint16_t, 4> {
  static constexpr const char* kName = "bfloat16";
  RAPT_SHARED static float widen(uint16_t bits) { return widen_bf16(bits); }
  RAPT_SHARED static uint16_t round(float value) { return round_to_bf16(value); }
};

template <>
struct Format<Element::boolean> : BasicFormat<Element::boolean, FormatKind::auxiliary, uint8_t, 6> {
  static constexpr const char* kName = "bool";
};

// The Open Compute Project's block scale: 2^(bits - 127), or NaN for 255.
template <>
struct Format<Element::e8m0> : BasicFormat<Element::e8m0, FormatKind::auxiliary, uint8_t, 14> {
  static constexpr const char* kName = "float8_e8m0fnu";

  // Both ends of the range need the highest bit of float32's mantissa.
  RAPT_SHARED static constexpr uint32_t float_bits(uint8_t bits) {
    return uint32_t{bits} << kFloatMantissaBits | (bits == 0 || bits == 255 ? 0x400000U : 0U);
  }
  RAPT_SHARED static float widen(uint8_t bits) { return float_of(float_bits(bits)); }
};

// A quantised format is a small float: a sign, an exponent and a mantissa. With block scales,
// kBlock elements share one of type Scale. `quantize_value` rounds from the constants alone.
template <Element kId, int kTypeCode>
struct MicroscalingFormat : BasicFormat<kId, FormatKind::quantized, uint8_t, kTypeCode> {
  using Scale = Format<Element::e8m0>;
  static constexpr int32_t kBlock = 32;
};

template <>
struct Format<Element::e4m3> : MicroscalingFormat<Element::e4m3, 10> {
  static constexpr const char* kName = "float8_e4m3fn";
  static constexpr uint32_t kMantissaBits = 3;
  static constexpr uint32_t kBias = 7;
  static constexpr float kLargest = 448;
  static constexpr uint32_t kNan = 0x7F;
  static constexpr uint32_t kInfinity = kNan;  // it has none

  // Moved into float16's fields, a finite value is this many times too small, subnormal or not.
  static constexpr float kFloat16Factor = 256;
  RAPT_SHARED static float widen(uint8_t bits) {
    const uint32_t magnitude = (bits & 0x7FU) == kNan ? 0x7E00 : (bits & 0x7FU) << 7;
    return widen_f16(static_cast<uint16_t>((bits & 0x80U) << 8 | magnitude)) * kFloat16Factor;
  }
};

template <>
struct Format<Element::e5m2> : MicroscalingFormat<Element::e5m2, 12> {
  static constexpr const char* kName = "float8_e5m2";
  static constexpr uint32_t kMantissaBits = 2;
  static constexpr uint32_t kBias = 15;
  static constexpr float kLargest = 57344;
  static constexpr uint32_t kNan = 0x7E;
  static constexpr uint32_t kInfinity = 0x7C;

  // It is the high byte of a float16.
  static constexpr float kFloat16Factor = 1;
  RAPT_SHARED static float widen(uint8_t bits) {
    return widen_f16(static_cast<uint16_t>(bits << 8));
  }
};

// Goes after the parameters of a lambda in shared code, for the reason that RAPT_SHARED gives.
#define RAPT_INLINED __attribute__((always_inline))

// Returns visit(Format<element>{}).
template <class Visit>
RAPT_SHARED constexpr auto with_format(Element element, const Visit& visit) {
#define RAPT_CASE(id) \
  case Element::id: return visit(Format<Element::id>{});
  switch (element) {
    RAPT_FORMATS(RAPT_CASE)  // NOLINT(bugprone-branch-clone)
    default: return visit(Format<Element::e8m0>{});
  }
#undef RAPT_CASE
}

#define RAPT_COUNT(id) +1  // NOLINT(bugprone-macro-parentheses)
inline constexpr int kFormatCount = RAPT_FORMATS(RAPT_COUNT);
#undef RAPT_COUNT
#undef RAPT_FORMATS

RAPT_SHARED constexpr FormatKind kind_of(Element element) {
  return with_format(element, [](auto format) RAPT_INLINED { return decltype(format)::kKind; });
}

// The nearest format of a kind after number `index` of the list, or before it if `step` is -1.
// It is -1 if there is none.
RAPT_SHARED constexpr int next_format(FormatKind kind, int index, int step = 1) {
  for (index += step; index >= 0 && index < kFormatCount; index += step) {
    if (kind_of(static_cast<Element>(index)) == kind) return index;
  }
  return -1;
}

// As with_format, for a quantised element; `visit` is compiled for no other. The most used format
// is first in the list and is tested last, so that its code takes no branch.
template <int kIndex = next_format(FormatKind::quantized, kFormatCount, -1), class Visit>
RAPT_SHARED constexpr auto with_quantized_format(Element element, const Visit& visit) {
  constexpr auto kElement = static_cast<Element>(kIndex);
  constexpr int kNext = next_format(FormatKind::quantized, kIndex, -1);
  if constexpr (kNext >= 0) {
    if (element == kElement) return visit(Format<kElement>{});
    return with_quantized_format<kNext>(element, visit);
  } else {
    return visit(Format<kElement>{});
  }
}

// The same for a cheap `visit` with no effects. It runs for every format, and one result is
// selected, so threads of a GPU do not branch.
template <int kIndex = next_format(FormatKind::quantized, -1), class Visit>
RAPT_SHARED constexpr auto select_quantized_format(Element element, const Visit& visit) {
  constexpr auto kElement = static_cast<Element>(kIndex);
  constexpr int kNext = next_format(FormatKind::quantized, kIndex);
  const auto own = visit(Format<kElement>{});
  if constexpr (kNext >= 0) {
    const auto others = select_quantized_format<kNext>(element, visit);
    return element == kElement ? own : others;
  } else {
    return own;
  }
}

}  // namespace rapt::core
