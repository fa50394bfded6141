// Instructions on floats. All are computed in float64 and then rounded, so the approximate ones are
// more exact than the chip's.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "tcgen05/interpreter/comparison.hpp"
#include "tcgen05/interpreter/machine.hpp"
#include "tcgen05/model/formats.hpp"

namespace interpreter {
namespace {

using tcgen05_model::Format;
using tcgen05_model::same_bits;
using Reals = std::array<double, 32>;
using enum Type::Family;

struct Rules {
  int rounding = FE_TONEAREST;
  bool to_whole = false, flushes = false, saturates = false, stays_finite = false,
       rectifies = false;

  explicit Rules(Statement& s) {
    constexpr int kRoundings[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    if (const int way = s.take_one({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
        way >= 0) {
      rounding = kRoundings[way % 4];
      to_whole = way >= 4;
    }
    s.take_all({"approx", "full"});
    flushes = s.take("ftz");
    saturates = s.take("sat");
    stays_finite = s.take("satfinite");
    rectifies = s.take("relu");
  }
};

class Rounding {
 public:
  explicit Rounding(int way) : is_directed_(way != FE_TONEAREST) {
    if (is_directed_) std::fesetround(way);
  }
  Rounding(const Rounding&) = delete;
  ~Rounding() {
    if (is_directed_) std::fesetround(FE_TONEAREST);
  }

 private:
  bool is_directed_;
};

uint32_t flushed(uint32_t bits, bool flushes) {
  return flushes && (bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits;
}

Reals widen(Type type, const Rules& rules, const Lanes& from, uint32_t element) {
  Reals to;
  const uint32_t shift = element * type.bits;
  const bool flushes = rules.flushes;
  if (!type.is_float()) {
    for (int i = 0; i < 32; ++i) {
      const uint64_t whole = type.extend(from[i]);
      to[i] = type.is_signed() ? static_cast<double>(static_cast<int64_t>(whole))
                               : static_cast<double>(whole);
    }
  } else if (type.bits == 64) {
    to = same_bits<Reals>(from);
  } else if (type.bits == 32) {
    for (int i = 0; i < 32; ++i) to[i] = same_bits<float>(flushed(from[i] >> shift, flushes));
  } else {
    const auto format = static_cast<Format>(static_cast<int>(type.family) - static_cast<int>(ieee));
    for (int i = 0; i < 32; ++i)
      to[i] = value_of(format, tcgen05_model::field(from[i], shift, type.bits));
  }
  return to;
}

uint64_t narrow_float(Type type, const Rules& rules, double value) {
  const int fraction = type.family == ieee     ? 10
                       : type.family == bfloat ? 7
                       : type.family == e4m3   ? 3
                                               : 2;
  const uint64_t all = (1U << (type.bits - 1)) - 1, infinity = all >> fraction << fraction;
  const uint64_t most = type.family == e4m3 ? all - 1 : infinity - 1;
  if (std::isnan(value)) return all;
  const auto bits = same_bits<uint64_t>(value);
  const int least = 2 - (1 << (type.bits - 2 - fraction));
  const int exponent = std::clamp(static_cast<int>(bits >> 52 & 0x7FF) - 1023, least, 200);
  const auto per_unit = same_bits<double>(static_cast<uint64_t>(1023 + fraction - exponent) << 52);
  const double units = std::min(std::abs(std::rint(value * per_unit)), 1e6);
  const uint64_t magnitude =
      (static_cast<uint64_t>(exponent - least) << fraction) + static_cast<uint64_t>(units);
  const bool stays = rules.stays_finite || (rules.rounding == FE_TOWARDZERO && !std::isinf(value));
  return bits >> 63 << (type.bits - 1) | (magnitude <= most ? magnitude : stays ? most : infinity);
}

uint64_t narrow_integer(Type type, double value) {
  const int bits = static_cast<int>(type.bits) - type.is_signed();
  const double limit = std::ldexp(1, bits);
  if (std::isnan(value)) return 0;
  if (value >= limit) return ~uint64_t{0} >> (64 - bits);
  if (value < 0) return type.is_signed() ? static_cast<int64_t>(std::max(value, -limit)) : 0;
  return static_cast<uint64_t>(value);
}

// Adds one element to `to`.
void narrow(Type type, const Rules& rules, Reals from, Lanes& to, uint32_t element) {
  if (rules.to_whole || rules.saturates || rules.rectifies)
    for (double& value : from) {
      if (rules.to_whole) value = std::rint(value);
      if (rules.saturates && type.is_float()) value = value > 0 ? std::min(value, 1.0) : 0;
      if (rules.rectifies && value < 0) value = 0;
    }
  const uint32_t shift = element * type.bits;
  const bool flushes = rules.flushes;
  if (!type.is_float()) {
    for (int i = 0; i < 32; ++i) to[i] = narrow_integer(type, from[i]);
  } else if (type.bits == 64) {
    to = same_bits<Lanes>(from);
  } else if (type.bits == 32) {
    // The chip has one NaN. Code that adds to a float's bits depends on which.
    for (int i = 0; i < 32; ++i) {
      const auto value = static_cast<float>(from[i]);
      to[i] |= uint64_t{value != value ? 0x7FFFFFFF : flushed(same_bits<uint32_t>(value), flushes)}
               << shift;
    }
  } else {
    for (int i = 0; i < 32; ++i) to[i] |= narrow_float(type, rules, from[i]) << shift;
  }
}

void write(Machine& m, Register to, const Lanes& values) {
  if (m.active == kAllLanes)
    m[to] = values;
  else
    m.each([&](uint32_t lane) { m[to][lane] = values[lane]; });
}

// An operation leaves its result in the first source.
using Operation = void (*)(Reals* sources);

#define OPERATION(value)                                                     \
  [](Reals* x) {                                                             \
    for (int i = 0; i < 32; ++i) {                                           \
      [[maybe_unused]] const double a = x[0][i], &b = x[1][i], &c = x[2][i]; \
      x[0][i] = (value);                                                     \
    }                                                                        \
  }

double greater(double a, double b) {
  return a > b || b != b || (a == b && !std::signbit(a)) ? a : b;
}
double greater_or_nan(double a, double b) { return a != a || b != b ? a + b : greater(a, b); }

// min and max take two or three sources, and fold them in turn.
Operation find_operation(Statement& s, Type type) {
  const std::string_view op = s.opcode;
  if (op == "add") return OPERATION(a + b);
  if (op == "sub") return OPERATION(a - b);
  if (op == "mul") return OPERATION(a * b);
  if (op == "div") return OPERATION(a / b);
  if (op == "fma" && type.bits == 64) return OPERATION(std::fma(a, b, c));
  if (op == "fma") return OPERATION(a * b + c);
  if (op == "neg") return OPERATION(-a);
  if (op == "abs") return OPERATION(std::abs(a));
  if (op == "copysign") return OPERATION(std::copysign(b, a));
  if (op == "rcp") return OPERATION(1 / a);
  if (op == "sqrt") return OPERATION(std::sqrt(a));
  if (op == "rsqrt") return OPERATION(1 / std::sqrt(a));
  if (op == "ex2") return OPERATION(std::exp2(a));
  if (op == "lg2") return OPERATION(std::log2(a));
  if (op == "tanh") return OPERATION(std::tanh(a));
  if (op == "max" && s.take("NaN")) return OPERATION(greater_or_nan(a, b));
  if (op == "min" && s.take("NaN")) return OPERATION(-greater_or_nan(-a, -b));
  if (op == "max") return OPERATION(greater(a, b));
  if (op == "min") return OPERATION(-greater(-a, -b));
  throw Error("it is unknown");
}

Handler decode_conversion(Statement& s, Type to_type, const Rules& rules) {
  const Type from_type = s.take_type();
  // With two sources, the first gives the high element.
  const std::array<Register, 2> from{s.arguments.size() == 3 ? s[2] : s[1], s[1]};
  return [=, to = s[0]](Machine& m) {
    const Rounding rounding(rules.rounding);
    Lanes result{};
    for (uint32_t i = 0; i < to_type.count; ++i)
      narrow(to_type, rules, widen(from_type, rules, m[from[i]], i % from_type.count), result, i);
    write(m, to, result);
  };
}

}  // namespace

Handler decode_float(Statement& s) {
  if (!s.has_float_type() || s.opcode == "mov" || s.opcode == "selp") return {};
  const Type type = s.take_type();
  const Rules rules(s);
  if (s.opcode == "cvt") return decode_conversion(s, type, rules);
  const std::array from{s[1], s[2], s[3]};
  if (s.opcode == "setp" && type.count == 1)
    return [=, to = s[0], holds = Comparison(s)](Machine& m) {
      const Reals a = widen(type, rules, m[from[0]], 0), b = widen(type, rules, m[from[1]], 0);
      m.each([&](uint32_t lane) { m[to][lane] = holds(a[lane], b[lane], m[from[2]][lane]); });
    };
  const size_t count = s.arguments.size() - 1;
  if (count == 0 || count > 3) throw Error("it needs one to three sources");
  const bool folds = count == 3 && s.opcode != "fma";
  return [=, to = s[0], operation = find_operation(s, type)](Machine& m) {
    const Rounding rounding(rules.rounding);
    Lanes result{};
    for (uint32_t element = 0; element < type.count; ++element) {
      Reals sources[3];
      for (size_t i = 0; i < count; ++i) sources[i] = widen(type, rules, m[from[i]], element);
      operation(sources);
      if (folds) {
        sources[1] = sources[2];
        operation(sources);
      }
      narrow(type, rules, sources[0], result, element);
    }
    write(m, to, result);
  };
}

}  // namespace interpreter
