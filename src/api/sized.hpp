// Structs of the C ABI that begin with their size, which an older or newer caller may have changed.
#pragma once

#include <algorithm>
#include <cstring>

#include "api/errors.hpp"
#include "rapt/onnx.h"

namespace rapt::api {

// The size of each struct in the first release that had it. These numbers never change.
template <class Struct>
inline constexpr size_t kFirstSize = 0;
template <>
inline constexpr size_t kFirstSize<rapt_context> = 72;
template <>
inline constexpr size_t kFirstSize<rapt_attention_args> = 688;
template <>
inline constexpr size_t kFirstSize<rapt_explanation> = 32;
template <>
inline constexpr size_t kFirstSize<rapt_merge_args> = 120;
template <>
inline constexpr size_t kFirstSize<rapt_append_args> = 296;
template <>
inline constexpr size_t kFirstSize<rapt_quantize_args> = 144;
template <>
inline constexpr size_t kFirstSize<rapt_tiled_scales_args> = 104;
template <>
inline constexpr size_t kFirstSize<rapt_onnx_shapes> = 168;
template <>
inline constexpr size_t kFirstSize<rapt_onnx_attention_args> = 536;
template <>
inline constexpr size_t kFirstSize<rapt_group_query_attention_args> = 696;
template <>
inline constexpr size_t kFirstSize<rapt_multi_head_attention_args> = 504;
template <>
inline constexpr size_t kFirstSize<rapt_paged_attention_args> = 792;

template <class Struct>
void require_sized(const Struct* given, const char* name) {
  static_assert(kFirstSize<Struct> > 0 && kFirstSize<Struct> <= sizeof(Struct));
  constexpr size_t kLargestPlausible = 1 << 14;
  if (given == nullptr) bad_value(name, " is NULL; it needs a struct");
  if (given->size < kFirstSize<Struct> || given->size > kLargestPlausible)
    bad_value(name, ".size is ", given->size, "; it needs the struct's sizeof, ", sizeof(Struct));
}

// Fields that the caller does not know are zero. Those that we do not know must be.
template <class Struct>
Struct read_sized(const Struct* given, const char* name) {
  require_sized(given, name);
  if (given->size == sizeof(Struct)) return *given;
  const size_t known = std::min(given->size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + known, bytes + given->size, [](unsigned char byte) { return byte != 0; }))
    fail(core::Fault::unsupported, name, " sets fields of a later release than " RAPT_VERSION);
  Struct copy{};
  std::memcpy(&copy, given, known);
  return copy;
}

template <class Struct>
void write_sized(Struct* given, Struct value) {
  value.size = given->size;
  std::memcpy(given, &value, std::min(given->size, sizeof(Struct)));
}

}  // namespace rapt::api
