// Reading and writing one element whose format is known only at run time. The switches here are
// spelled out, since nvcc makes longer code of one that is generated from the list.
#pragma once

#include "core/formats/traits.hpp"

namespace rapt::core {

RAPT_SHARED constexpr int bytes_of(Element element) {
  switch (element) {
    case Element::f64: return 8;
    case Element::f32: return 4;
    case Element::f16:
    case Element::bf16: return 2;
    default: return 1;
  }
}

// Element `index` of an array of a real format.
template <class Real>
RAPT_SHARED Real load_real(const void* data, Element element, int64_t index) {
  switch (element) {
    case Element::f64: return static_cast<Real>(static_cast<const double*>(data)[index]);
    case Element::f32: return static_cast<const float*>(data)[index];
    case Element::f16: return widen_f16(static_cast<const uint16_t*>(data)[index]);
    default: return widen_bf16(static_cast<const uint16_t*>(data)[index]);
  }
}

template <class Real>
RAPT_SHARED void store_real(void* data, Element element, int64_t index, Real value) {
  const auto single = static_cast<float>(value);
  switch (element) {
    case Element::f64: static_cast<double*>(data)[index] = value; break;
    case Element::f32: static_cast<float*>(data)[index] = single; break;
    case Element::f16: static_cast<uint16_t*>(data)[index] = round_to_f16(single); break;
    default: static_cast<uint16_t*>(data)[index] = round_to_bf16(single);
  }
}

RAPT_SHARED constexpr bool switches_follow_the_list() {
  int real_formats = 0;
  for (int index = 0; index < kFormatCount; ++index) {
    const auto element = static_cast<Element>(index);
    const int bits = with_format(element, [](auto format) { return decltype(format)::kBits; });
    if (bits != 8 * bytes_of(element)) return false;
    real_formats += kind_of(element) == FormatKind::real ? 1 : 0;
  }
  return real_formats == 4;
}
static_assert(switches_follow_the_list(), "a new real format, or a new width, needs cases above");

}  // namespace rapt::core
