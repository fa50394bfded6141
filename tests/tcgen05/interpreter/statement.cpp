#include <algorithm>
#include <charconv>

#include "tcgen05/interpreter/program.hpp"

namespace interpreter {

Type type_named(std::string_view name) {
  using enum Type::Family;
  static constexpr std::pair<std::string_view, Type> kTypes[] = {
      {"pred", {bits, 1}},           {"b8", {bits, 8}},
      {"b16", {bits, 16}},           {"b32", {bits, 32}},
      {"b64", {bits, 64}},           {"u8", {bits, 8}},
      {"u16", {bits, 16}},           {"u32", {bits, 32}},
      {"u64", {bits, 64}},           {"s8", {signed_integer, 8}},
      {"s16", {signed_integer, 16}}, {"s32", {signed_integer, 32}},
      {"s64", {signed_integer, 64}}, {"f16", {ieee, 16}},
      {"f32", {ieee, 32}},           {"f64", {ieee, 64}},
      {"bf16", {bfloat, 16}},        {"f16x2", {ieee, 16, 2}},
      {"f32x2", {ieee, 32, 2}},      {"bf16x2", {bfloat, 16, 2}},
      {"e4m3x2", {e4m3, 8, 2}},      {"e5m2x2", {e5m2, 8, 2}}};
  for (const auto& [known, type] : kTypes)
    if (known == name) return type;
  return {};
}

bool Statement::take(std::string_view modifier) {
  const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

int Statement::take_one(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices)
    if (take(choice)) return static_cast<int>(&choice - choices.begin());
  return -1;
}

void Statement::take_all(std::initializer_list<std::string_view> optional) {
  for (const std::string_view modifier : optional) take(modifier);
}

void Statement::require(std::initializer_list<std::string_view> needed) {
  for (const std::string_view modifier : needed)
    if (!take(modifier)) throw Error("it is known only with ." + std::string(modifier));
}

uint32_t Statement::take_number(std::string_view prefix, uint32_t otherwise) {
  for (const std::string_view modifier : modifiers) {
    const char* end = modifier.data() + modifier.size();
    uint32_t number = 0;
    if (modifier.starts_with(prefix) &&
        std::from_chars(modifier.data() + prefix.size(), end, number).ptr == end && take(modifier))
      return number;
  }
  return otherwise;
}

Type Statement::take_type() {
  for (const std::string_view modifier : modifiers)
    if (const Type type = type_named(modifier); type.bits != 0 && take(modifier)) return type;
  throw Error("it has no known type");
}

bool Statement::has_float_type() const {
  return std::any_of(modifiers.begin(), modifiers.end(),
                     [](std::string_view modifier) { return type_named(modifier).is_float(); });
}

}  // namespace interpreter
