// Branches and calls, what the lanes of a warp do together, and what changes nothing here.
#include <algorithm>
#include <bit>

#include "tcgen05/interpreter/machine.hpp"

namespace interpreter {
namespace {

Handler decode_branch(Statement& s) {
  s.take_all({"uni"});
  const std::vector<uint32_t> labels =
      s.arguments.empty() ? std::vector<uint32_t>{} : s.arguments.back().labels;
  const Register first = s[0];
  if (s.opcode == "exit") return [](Machine& m) { m.then = Machine::Then::branch; };
  if (s.opcode == "bra")
    return [to = labels.at(0)](Machine& m) { m.branch(m.active, m.program.labels[to]); };
  if (s.opcode == "call")
    return [=, to = labels.at(0)](Machine& m) {
      m.each([&](uint32_t lane) { m[first][lane] = m.place + 1; });
      m.branch(m.active, m.program.labels[to], 1);
    };
  if (s.opcode == "ret")
    return [=](Machine& m) {
      m.each([&](uint32_t lane) { m.branch(1U << lane, m[first][lane], -1); });
    };
  s.require({"idx"});
  return [=](Machine& m) {
    m.each([&](uint32_t lane) {
      const uint32_t index = m[first][lane];
      if (index >= labels.size()) throw Error("a branch's index is outside its table");
      m.branch(1U << lane, m.program.labels[labels[index]]);
    });
  };
}

Handler decode_shuffle(Statement& s) {
  const int way = s.take_one({"up", "down", "bfly", "idx"});
  s.require({"b32"});
  const auto& results = s.arguments.at(0).registers;
  return [way, to = s[0], valid = results.size() > 1 ? results[1] : kSink, from = s[1], b = s[2],
          c = s[3]](Machine& m) {
    const Lanes values = m[from];
    m.each([&](uint32_t lane) {
      const int self = static_cast<int>(lane), step = m[b][lane] & 31,
                segment = m[c][lane] >> 8 & 31;
      const int limit = (self & segment) | (m[c][lane] & 31 & ~segment);
      const int other = way == 0   ? self - step
                        : way == 1 ? self + step
                        : way == 2 ? self ^ step
                                   : (self & segment) | (step & ~segment);
      const bool is_inside = way == 0 ? other >= limit : other <= limit;
      m[to][lane] = values[is_inside ? other : self];
      m[valid][lane] = is_inside;
    });
  };
}

// Each lane gets a fold over the values of its members, from its own value.
template <class Fold>
Handler over_members(Statement& s, Fold fold) {
  return [fold, to = s[0], from = s[1], members = s[2]](Machine& m) {
    const Lanes values = m[from];
    m.each([&](uint32_t lane) {
      uint64_t result = 0;
      bool is_first = true;
      for (uint32_t left = m[members][lane] & m.active; left != 0;
           left &= left - 1, is_first = false) {
        const int other = std::countr_zero(left);
        result = fold(result, is_first, values[lane], values[other], other);
      }
      m[to][lane] = result;
    });
  };
}

Handler decode_collective(Statement& s) {
  s.require({"sync"});
  s.gathers = Gathers::members;
  if (s.opcode == "shfl") return decode_shuffle(s);
  if (s.opcode == "elect")
    return [to = s[0], elected = s.arguments.at(0).registers.at(1), members = s[1]](Machine& m) {
      m.each([&](uint32_t lane) {
        m[to][lane] = std::countr_zero(static_cast<uint32_t>(m[members][lane]) & m.active);
        m[elected][lane] = m[to][lane] == lane;
      });
    };
  const Type type = s.take_type();
  if (s.opcode == "match") {
    s.require({"any"});
    return over_members(s, [=](uint64_t result, bool, uint64_t own, uint64_t value, int lane) {
      return result | uint64_t{type.extend(own) == type.extend(value)} << lane;
    });
  }
  if (s.opcode == "vote") {
    const int way = s.take_one({"ballot", "any", "all"});
    const uint64_t flip = s.arguments.at(1).is_negated;
    return over_members(s, [=](uint64_t result, bool is_first, uint64_t, uint64_t value, int lane) {
      value = (value ^ flip) & 1;
      return way == 0               ? result | value << lane
             : way == 1 || is_first ? result | value
                                    : result & value;
    });
  }
  const int way = s.take_one({"add", "min", "max", "and", "or"});
  if (type.is_float()) throw Error("it is known only for integers");
  return over_members(
      s, [=](uint64_t result, bool is_first, uint64_t, uint64_t bits, int) -> uint64_t {
        const auto a = static_cast<int64_t>(result), b = static_cast<int64_t>(type.extend(bits));
        if (is_first) return b;
        return way == 0   ? a + b
               : way == 1 ? std::min(a, b)
               : way == 2 ? std::max(a, b)
               : way == 3 ? a & b
                          : a | b;
      });
}

}  // namespace

Handler decode_control(Statement& s) {
  const std::string_view op = s.opcode;
  if (op == "bra" || op == "brx" || op == "call" || op == "ret" || op == "exit")
    return decode_branch(s);
  if (op == "shfl" || op == "vote" || op == "elect" || op == "match" || op == "redux")
    return decode_collective(s);
  if (op == "activemask" && s.take("b32"))
    return [to = s[0]](Machine& m) { m.each([&](uint32_t lane) { m[to][lane] = m.active; }); };
  if (op == "trap") return [](Machine&) { throw Error("a trap"); };
  if (op == "nanosleep" && s.take("u32")) return [](Machine& m) { m.then = Machine::Then::yield; };
  if (op == "bar" && s.take("warp") && s.take("sync")) {
    s.gathers = Gathers::members_anywhere;
    return [](Machine&) {};
  }
  // Launches run one after another, with no cache, and with any number of registers.
  if (op == "setmaxnreg" || op == "griddepcontrol" || op == "prefetch" || op == "createpolicy" ||
      op == "membar") {
    if (op == "setmaxnreg") s.gathers = Gathers::warp;
    s.modifiers.clear();
    return [](Machine&) {};
  }
  return {};
}

}  // namespace interpreter
