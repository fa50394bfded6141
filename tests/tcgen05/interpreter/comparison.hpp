// What a setp asks, of integers or floats.
#pragma once

#include "tcgen05/interpreter/program.hpp"

namespace interpreter {

class Comparison {
 public:
  explicit Comparison(Statement& s) {
    // In this order, an index has a bit for each outcome: less, equal, greater, unordered.
    outcomes_ = 1 + s.take_one({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                                "leu", "gtu", "neu", "geu"});
    if (outcomes_ == 0 || s.arguments.at(0).registers.size() != 1)
      throw Error("its comparison is unknown");
    joins_by_ = s.take_one({"and", "or"});
    flip_ = s.arguments.back().is_negated;
  }

  template <class Number>
  bool operator()(Number a, Number b, uint64_t predicate) const {
    const bool holds = (outcomes_ & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0;
    const bool other = ((predicate & 1) != 0) != flip_;
    return joins_by_ < 0 ? holds : joins_by_ == 0 ? holds && other : holds || other;
  }

 private:
  int outcomes_, joins_by_;
  bool flip_;
};

}  // namespace interpreter
