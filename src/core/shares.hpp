// Decode's schedule: every key tile of the batch in one line, cut into equal shares.
//
// A team of blocks takes one share. Its members read neighbouring heads of the same tokens at the
// same time, which suits DRAM. A lane is one query tile of the heads that a team covers at once, and
// a cell is one key tile of a lane.
#pragma once

#include "core/tiling.hpp"

namespace rapt::core {

struct Teams {
  int32_t count = 1;
  int32_t members = 1;      // divides the tiling's head groups
  int32_t least_share = 1;  // fewer cells than this do not repay a combine
};

struct Cells {
  int64_t count = 0;
  int32_t longest_lane = 0;

  RAPT_SHARED Cells operator+(const Cells& other) const {
    return {count + other.count, greater(longest_lane, other.longest_lane)};
  }
};

// A sequence without keys still has a cell in each lane, so that someone writes its zeros.
RAPT_SHARED Cells cells_of(const Sequence& sequence, const Tiling& tiling, const Teams& teams) {
  const int32_t each = greater(tiling.tiles_touching(sequence.keys).size(), 1);
  const int64_t lanes = int64_t{tiling.query_tiles(sequence)} * (tiling.head_groups / teams.members);
  return {lanes * each, each};
}

// Cells in a share. Memory is the bound, so where lanes are equal a few idle teams cost less than
// the cuts that a share out of step with them would add.
RAPT_SHARED int64_t share_of(const Cells& batch, const Teams& teams) {
  const int64_t share = greater<int64_t>(ceil_div<int64_t>(batch.count, teams.count), teams.least_share);
  const int64_t lane = batch.longest_lane;
  if (lane == 0 || batch.count % lane != 0) return share;
  const int64_t in_step = share >= lane ? round_up(share, lane) : lane / (lane / share);
  return in_step >= share && (in_step - share) * 4 <= share ? in_step : share;
}

// The piece of a lane that lies in one share.
struct Segment {
  Work work;
  int32_t part = 0;
  int32_t first_block = 0;  // which has part 0; no other cut lane starts in that block
  int64_t first_slot = 0;   // of part 0's partial results; each part has tiling.rows() slots
};

// Slots for partial results that a launch may use.
RAPT_SHARED int64_t share_slots(const Tiling& tiling, const Teams& teams) {
  return int64_t{2} * teams.count * teams.members * tiling.rows();
}

// Walks through one block's share.
struct ShareCursor {
  int64_t share = 1;
  int64_t cell = 0;
  int64_t end = 0;
  int64_t sequence_cell = 0;  // where sequence `index` starts
  TokensBefore before;
  int32_t index = 0;

  RAPT_SHARED bool done() const { return cell >= end; }

  RAPT_SHARED Segment next(const Problem& problem, const Tiling& tiling, const Teams& teams,
                           int32_t block) {
    Sequence sequence;
    Cells cells;
    for (;; ++index) {
      sequence = find_sequence(problem, index, before);
      cells = cells_of(sequence, tiling, teams);
      if (cell < sequence_cell + cells.count) break;
      sequence_cell += cells.count;
      before = before + tokens_of(problem, index);
    }
    const int64_t lane = (cell - sequence_cell) / cells.longest_lane;
    const int64_t lane_begin = sequence_cell + lane * cells.longest_lane;
    const int64_t lane_end = lane_begin + cells.longest_lane;
    const int32_t tiles = tiling.query_tiles(sequence);
    const int32_t member = block % teams.members;

    Segment segment;
    Work& work = segment.work;
    work = make_work(problem, tiling, sequence, static_cast<int32_t>(lane % tiles),
                     static_cast<int32_t>(lane / tiles) * teams.members + member);
    const int64_t tile_of_cell_0 = tiling.tiles_touching(sequence.keys).begin - lane_begin;
    const int64_t stop = lesser(end, lane_end);
    work.key_tiles = {greater(work.key_tiles.begin, static_cast<int32_t>(tile_of_cell_0 + cell)),
                      lesser(work.key_tiles.end, static_cast<int32_t>(tile_of_cell_0 + stop))};
    cell = stop;

    // A lane cut in n starts n - 1 teams or more before the next, so slots 2 * team + part are its own.
    const auto first_team = static_cast<int32_t>(lane_begin / share);
    work.parts = static_cast<int32_t>((lane_end - 1) / share) - first_team + 1;
    segment.part = block / teams.members - first_team;
    segment.first_block = first_team * teams.members + member;
    segment.first_slot = int64_t{2} * (member * teams.count + first_team) * tiling.rows();
    work.first_partial = segment.first_slot + int64_t{segment.part} * tiling.rows();
    return segment;
  }
};

// All of a KV head's query heads where they fit in `most_rows`, with as many queries as there can be.
inline Tiling make_decode_tiling(const Problem& problem, int32_t most_queries, int32_t most_rows,
                                 int32_t keys) {
  int32_t heads = lesser(problem.group(), most_rows);
  while (problem.group() % heads != 0) --heads;
  return {heads, clamp(most_queries, 1, most_rows / heads), keys, problem.q_heads / heads};
}

}  // namespace rapt::core
