// The C ABI's dtypes as the formats of core/formats/traits.hpp.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "core/formats/traits.hpp"
#include "rapt/rapt.h"

namespace rapt::api {

// Indexed by core::Element.
inline constexpr auto kDtypes = [] {
  std::array<rapt_dtype, core::kFormatCount> dtypes{};
  for (int index = 0; index < core::kFormatCount; ++index)
    dtypes[index] = core::with_format(static_cast<core::Element>(index), [](auto format) {
      return decltype(format)::kDlpackCode << 8 | decltype(format)::kBits;
    });
  return dtypes;
}();

constexpr std::optional<core::Element> element_of(rapt_dtype dtype) {
  for (int index = 0; index < core::kFormatCount; ++index) {
    if (kDtypes[index] == dtype) return static_cast<core::Element>(index);
  }
  return std::nullopt;
}

constexpr bool is_of_kind(rapt_dtype dtype, core::FormatKind kind) {
  const std::optional<core::Element> element = element_of(dtype);
  return element && core::kind_of(*element) == kind;
}

// "a, b or c", for a message.
inline std::string names_of(core::FormatKind kind) {
  std::string names;
  for (int index = core::next_format(kind, -1); index >= 0;) {
    const auto element = static_cast<core::Element>(index);
    index = core::next_format(kind, index);
    if (!names.empty()) names += index >= 0 ? ", " : " or ";
    names += core::with_format(element, [](auto format) { return decltype(format)::kName; });
  }
  return names;
}

}  // namespace rapt::api
