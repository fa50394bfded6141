// Cutting a call into items of work for the CPU's threads.
#pragma once

#include <vector>

#include "cpu/routines.hpp"

namespace rapt::cpu {

enum class Phase : uint8_t { prefill, decode };

// Some queries of one of the schedule's items.
struct Piece {
  int64_t item;
  core::Range queries;
};

struct Plan {
  Job job;  // with no partials yet
  int workers = 1;
  std::vector<core::Run> runs;
  core::Counts totals;
  int64_t whole_items = 0;    // the schedule's first items
  std::vector<Piece> pieces;  // and its others

  [[nodiscard]] int64_t items() const { return whole_items + std::ssize(pieces); }
  [[nodiscard]] core::WorkTile work(int64_t item) const;
  [[nodiscard]] core::SplitRow split_row(int64_t row) const;
};

// Whether every sequence has so few rows for each KV head that the decode code is the faster.
bool suits_decode(const core::Problem& problem, const Routines& routines);

Plan make_plan(const core::Problem& problem, const Routines& routines, Phase phase, int threads);

}  // namespace rapt::cpu
