// Instructions on integers, bits and predicates. All are computed in 64 bits.
#include <algorithm>
#include <bit>

#include "tcgen05/interpreter/comparison.hpp"
#include "tcgen05/interpreter/machine.hpp"

namespace interpreter {
namespace {

__extension__ using Wide = __int128;

// `function` gets up to four sources, the first two extended by `type`.
template <class Function>
Handler lanewise(const Statement& s, Type type, Function function) {
  return [=, to = s[0], a = s[1], b = s[2], c = s[3], d = s[4]](Machine& m) {
    const Type own = type;
    Lanes& result = m[to];
    const Lanes &as = m[a], &bs = m[b], &cs = m[c], &ds = m[d];
    m.each([&](uint32_t i) {
      result[i] = function(own.extend(as[i]), own.extend(bs[i]), cs[i], ds[i]);
    });
  };
}

#define LANEWISE(value)                                                                          \
  lanewise(                                                                                      \
      s, type,                                                                                   \
      [=]([[maybe_unused]] uint64_t a, [[maybe_unused]] uint64_t b, [[maybe_unused]] uint64_t c, \
          [[maybe_unused]] uint64_t d) -> uint64_t { return value; })

Wide widened(Type type, uint64_t value) {
  return type.is_signed() ? Wide{static_cast<int64_t>(value)} : Wide{value};
}

uint64_t low_bits(uint64_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

uint64_t shifted_right(Type type, uint64_t value, uint32_t by) {
  return widened(type, value) >> std::min(by, 64U);
}

uint64_t extracted(Type type, uint64_t value, uint32_t from, uint32_t count) {
  if (count == 0) return 0;
  return Type{type.family, std::min(count, 64U)}.extend(shifted_right(type, value, from));
}

uint64_t inserted(uint64_t value, uint64_t into, uint32_t from, uint32_t count) {
  return from >= 64 ? into
                    : (into & ~(low_bits(count) << from)) | (value & low_bits(count)) << from;
}

uint64_t permuted(uint64_t bytes, uint64_t selectors) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const uint64_t byte = bytes >> 8 * (selectors & 7) & 0xFF;
    result |= ((selectors & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

uint64_t looked_up(uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
  uint64_t result = 0;
  for (int row = 0; row < 8; ++row)
    if ((table >> row & 1) != 0)
      result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  return result;
}

uint64_t reversed(uint64_t value, uint32_t bits) {
  uint64_t result = 0;
  for (uint32_t i = 0; i < bits; ++i) result = result << 1 | (value >> i & 1);
  return result;
}

uint64_t found_bit(Type type, uint64_t value, bool as_shift) {
  if (widened(type, value) < 0) value = ~value;
  const uint64_t width = std::bit_width(value);
  return value == 0 ? 0xFFFFFFFF : as_shift ? type.bits - width : width - 1;
}

Handler decode_move(Statement& s, Type type) {
  const std::vector<Register> to = s.arguments.at(0).registers, from = s.arguments.at(1).registers;
  const uint64_t offset = s.arguments[1].offset;
  if (to.size() == 1 && from.size() == 1) return LANEWISE(a + offset);
  const uint32_t to_bits = type.bits / to.size(), from_bits = type.bits / from.size();
  return [=](Machine& m) {
    m.each([&](uint32_t lane) {
      uint64_t whole = 0;
      for (size_t i = 0; i < from.size(); ++i)
        whole |= (m[from[i]][lane] & low_bits(from_bits)) << i * from_bits;
      for (size_t i = 0; i < to.size(); ++i) m[to[i]][lane] = whole >> i * to_bits;
    });
  };
}

Handler decode_bits(Statement& s, Type type) {
  const std::string_view op = s.opcode;
  if (op == "and") return LANEWISE(a & b);
  if (op == "or") return LANEWISE(a | b);
  if (op == "xor") return LANEWISE(a ^ b);
  if (op == "not") return LANEWISE(~a);
  if (op == "lop3") return LANEWISE(looked_up(a, b, c, d));
  if (op == "shl")
    return LANEWISE(static_cast<uint32_t>(b) >= 64 ? 0 : a << static_cast<uint32_t>(b));
  if (op == "shr") return LANEWISE(shifted_right(type, a, b));
  if (op == "bfe") return LANEWISE(extracted(type, a, b & 0xFF, c & 0xFF));
  if (op == "bfi") return LANEWISE(inserted(a, b, c & 0xFF, d & 0xFF));
  if (op == "prmt") return LANEWISE(permuted(a | b << 32, c));
  if (op == "popc") return LANEWISE(std::popcount(a));
  if (op == "clz") return LANEWISE(type.bits - std::bit_width(a));
  if (op == "brev") return LANEWISE(reversed(a, type.bits));
  if (op == "bfind") {
    const bool as_shift = s.take("shiftamt");
    return LANEWISE(found_bit(type, a, as_shift));
  }
  if (op != "shf") return {};
  const bool is_left = s.take_one({"l", "r"}) == 0, wraps = s.take_one({"wrap", "clamp"}) == 0;
  const auto amount = [=](uint32_t by) { return wraps ? by % 32 : std::min(by, 32U); };
  return LANEWISE((a | b << 32) >> (is_left ? 32 - amount(c) : amount(c)));
}

}  // namespace

Handler decode_integer(Statement& s) {
  const std::string_view op = s.opcode;
  if (op == "max" && s.take("u16x2"))
    return lanewise(s, type_named("u32"), [](uint64_t a, uint64_t b, uint64_t, uint64_t) {
      return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xFFFF, b & 0xFFFF);
    });
  const Type type = s.take_type();
  if (op == "mov") return decode_move(s, type);
  if (op == "selp") return LANEWISE((c & 1) != 0 ? a : b);
  if (s.has_float_type() || type.is_float()) return {};
  const auto value = [type](uint64_t bits) { return widened(type, bits); };
  if (op == "cvt") {
    const Type from = s.take_type();
    const bool saturates = s.take("sat");
    const Wide most = low_bits(type.bits - type.is_signed()),
               least = type.is_signed() ? -most - 1 : 0;
    return lanewise(s, from, [=](uint64_t a, uint64_t, uint64_t, uint64_t) {
      return type.extend(
          saturates ? static_cast<uint64_t>(std::clamp(widened(from, a), least, most)) : a);
    });
  }
  if (op == "setp") {
    const Comparison holds(s);
    return LANEWISE(holds(value(a), value(b), c));
  }
  if (op == "add") return LANEWISE(a + b);
  if (op == "sub") return LANEWISE(a - b);
  if (op == "neg") return LANEWISE(-a);
  if (op == "abs") return LANEWISE(value(a) < 0 ? -a : a);
  if (op == "min" || op == "max") {
    const bool is_max = op == "max", stops_at_zero = s.take("relu");
    const auto floored = [=](uint64_t x) { return stops_at_zero && value(x) < 0 ? 0 : x; };
    return LANEWISE(floored((value(a) < value(b)) == is_max ? b : a));
  }
  if (op == "div") return LANEWISE(b == 0 ? ~b : static_cast<uint64_t>(value(a) / value(b)));
  if (op == "rem") return LANEWISE(b == 0 ? ~b : static_cast<uint64_t>(value(a) % value(b)));
  if (op != "mul" && op != "mad") return decode_bits(s, type);
  if (s.take_one({"hi", "lo", "wide"}) != 0) return LANEWISE(a * b + c);
  __extension__ using Unsigned = unsigned __int128;
  return LANEWISE(
      static_cast<uint64_t>(static_cast<Unsigned>(value(a)) * static_cast<Unsigned>(value(b)) >>
                            type.bits) +
      c);
}

}  // namespace interpreter
