// The CPU's tile scheduler. It turns a call into a list of tasks, from which threads take the next.
// A task is a work tile, or a piece of one of the last work tiles.
#pragma once

#include <vector>

#include "cpu/schedule/batch.hpp"

namespace rapt::cpu {

enum class Phase : uint8_t { prefill, decode };

// Some queries of a work tile.
struct Piece {
  int64_t work_tile;
  core::Range queries;
};

struct Plan {
  Job job;  // with no partials yet
  int workers = 1;
  std::vector<core::Run> runs;
  core::Counts totals;
  int64_t whole_tiles = 0;     // the first tasks
  std::vector<Piece> pieces;   // the other tasks
  int64_t tasks_per_turn = 1;  // that a thread takes at once

  [[nodiscard]] int64_t tasks() const { return whole_tiles + std::ssize(pieces); }
  [[nodiscard]] core::WorkTile work(int64_t task) const;
  [[nodiscard]] core::SplitRow split_row(int64_t row) const;
};

Plan make_plan(const core::Problem& problem, const Routines& routines, Phase phase, int threads);

}  // namespace rapt::cpu
