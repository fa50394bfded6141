// Decode's schedule: every key tile of the batch in one line, cut into equal shares.
//
// A team of workers takes one share. Its members read neighbouring heads of the same tokens at the
// same time, which suits DRAM. A worker is a block, or a cluster of blocks that share its keys. A
// lane is one query tile of the heads that a team covers at once, and a cell is one key tile of a
// lane.
//
// One GPU thread runs this while the rest wait, so it counts in 32 bits and avoids divisions.
#pragma once

#include <bit>
#include <numeric>

#include "core/schedule/tiling.hpp"

namespace rapt::core {

struct CtaGroups {
  uint32_t count = 0;
  uint32_t member_bits = 0;   // a team has 2^member_bits workers, which divides the head groups
  uint32_t cluster_bits = 0;  // a worker has 2^cluster_bits blocks
  uint32_t lanes = 0;         // of clusters, whose count is a multiple of this

  RAPT_SHARED uint32_t members() const { return 1U << member_bits; }
  RAPT_SHARED uint32_t workers() const { return count << member_bits; }
  RAPT_SHARED uint32_t cluster_size() const { return 1U << cluster_bits; }
  RAPT_SHARED uint32_t blocks() const { return workers() << cluster_bits; }
  RAPT_SHARED uint32_t worker_of(uint32_t block) const { return block >> cluster_bits; }
  RAPT_SHARED uint32_t rank_of(uint32_t block) const { return block & (cluster_size() - 1); }
  RAPT_SHARED uint32_t team_of(uint32_t block) const { return worker_of(block) >> member_bits; }
  RAPT_SHARED uint32_t member_of(uint32_t block) const {
    return worker_of(block) & (members() - 1);
  }
  RAPT_SHARED int32_t head_group_of(uint32_t head_team, uint32_t block) const {
    return static_cast<int32_t>((head_team << member_bits) + member_of(block));
  }

  // The block's nearly equal part of what its worker has.
  RAPT_SHARED Range part_of(Range whole, uint32_t block) const {
    const auto size = static_cast<uint32_t>(whole.size());
    const uint32_t rank = rank_of(block);
    return {whole.begin + static_cast<int32_t>(size * rank >> cluster_bits),
            whole.begin + static_cast<int32_t>(size * (rank + 1) >> cluster_bits)};
  }
};

// Slots for partial results that a launch may use.
inline int64_t share_slots(const Tiling& tiling, const CtaGroups& teams) {
  return int64_t{2} * teams.workers() * tiling.rows();
}

inline uint32_t member_bits_for(const Tiling& tiling, uint32_t workers) {
  constexpr int32_t kMostMembers = 8;
  const auto members = static_cast<uint32_t>(std::gcd(tiling.head_groups, kMostMembers));
  return static_cast<uint32_t>(std::bit_width(lesser(members, workers)) - 1);
}

// `query_tiles` is the batch's likely total. Memory is the bound, so a few idle blocks cost less
// than the cuts that teams out of step with equal lanes would add.
inline CtaGroups form_teams(const Tiling& tiling, int64_t query_tiles, int64_t most_lane_cells,
                            uint32_t blocks) {
  const uint32_t bits = member_bits_for(tiling, blocks);
  const int64_t lanes = query_tiles * (tiling.head_groups >> bits);
  const int64_t most =
      lesser<int64_t>(blocks >> bits, lanes * greater<int64_t>(most_lane_cells, 1));
  const int64_t in_step =
      lanes > most ? ceil_div(lanes, ceil_div(lanes, most)) : most / lanes * lanes;
  return {static_cast<uint32_t>(in_step * 8 >= most * 7 ? in_step : most), bits};
}

// Teams of at most `clusters` clusters, the same number for each lane. There are none if the lanes
// are more. A lane is cut only where each block still gets a cell.
inline CtaGroups form_cluster_teams(const Tiling& tiling, int64_t query_tiles,
                                    int64_t most_lane_cells, uint32_t cluster_bits,
                                    uint32_t clusters) {
  if (query_tiles * tiling.head_groups > clusters) return {};
  const uint32_t bits = member_bits_for(tiling, clusters);
  const auto lanes = static_cast<uint32_t>(query_tiles * (tiling.head_groups >> bits));
  const auto each = clamp<int64_t>(most_lane_cells >> cluster_bits, 1, (clusters >> bits) / lanes);
  return {lanes * static_cast<uint32_t>(each), bits, cluster_bits, lanes};
}

struct Cells {
  uint32_t query_tiles = 0;
  uint32_t in_lane = 0;
  uint32_t count = 0;
};

// A sequence without keys still has a cell in each lane, so that someone writes its zeros.
RAPT_SHARED Cells cells_of(const Sequence& sequence, const Tiling& tiling, const CtaGroups& teams) {
  const uint32_t tiles =
      sequence.rows <= tiling.tokens ? lesser(sequence.rows, 1) : tiling.query_tiles(sequence);
  const uint32_t in_lane = greater(tiling.tiles_touching(sequence.keys).size(), 1);
  return {tiles, in_lane, tiles * (tiling.head_groups >> teams.member_bits) * in_lane};
}

// The piece of a lane that lies in one share.
struct WorkRange {
  WorkTile work;
  int32_t part = 0;
  int32_t first_block = 0;  // of this rank that has part 0; no other cut lane starts there
  int32_t first_slot = 0;   // of part 0's partial results; each part has tiling.rows() slots

  // A lane cut in n starts n - 1 teams or more before the next, so slots 2 * team + part are its
  // own.
  RAPT_SHARED void cut(const Tiling& tiling, const CtaGroups& teams, uint32_t block,
                       uint32_t first_team, uint32_t own_part, uint32_t parts) {
    const uint32_t member = teams.member_of(block);
    work.splits = static_cast<int32_t>(parts);
    part = static_cast<int32_t>(own_part);
    first_block =
        static_cast<int32_t>((((first_team << teams.member_bits) + member) << teams.cluster_bits) +
                             teams.rank_of(block));
    first_slot = static_cast<int32_t>(2 * (member * teams.count + first_team)) * tiling.rows();
    work.first_partial = first_slot + part * tiling.rows();
  }
};

// Past 16 parts, adding them up takes longer than a second cell does. A third could cut lanes that
// the host takes to be whole.
RAPT_SHARED uint32_t least_share(uint32_t cells) { return cells > 16 ? 2 : 1; }

// Walks through one block's share.
struct StreamKCursor {
  Sequence sequence;
  TokensBefore before;
  Cells cells;
  uint32_t sequence_cell = 0;  // where `sequence` starts
  uint32_t share = 1;
  uint32_t cell = 0;
  uint32_t end = 0;

  RAPT_SHARED void take_share(uint32_t batch_cells, const CtaGroups& teams, uint32_t block) {
    if (teams.cluster_bits > 0) {
      const uint32_t each = greater(batch_cells / (teams.lanes << teams.cluster_bits), 1U);
      share = greater(ceil_div(batch_cells, lesser(each * teams.lanes, teams.count)), 1U);
    } else {
      share = greater(ceil_div(batch_cells, teams.count), least_share(batch_cells));
    }
    cell = teams.team_of(block) * share;
    end = lesser(cell + share, batch_cells);
  }

  RAPT_SHARED bool done() const { return cell >= end; }

  RAPT_SHARED WorkRange next(const Problem& problem, const Tiling& tiling, const CtaGroups& teams,
                             uint32_t block) {
    while (cell - sequence_cell >= cells.count) {
      sequence_cell += cells.count;
      before = step_past(problem, sequence.index, before);
      sequence = find_sequence(problem, sequence.index + 1, before);
      cells = cells_of(sequence, tiling, teams);
    }
    uint32_t lane = 0;
    uint32_t query_tile = 0;
    uint32_t head_team = 0;
    if (cell - sequence_cell >= cells.in_lane) {
      lane = (cell - sequence_cell) / cells.in_lane;
      query_tile = lane % cells.query_tiles;
      head_team = lane / cells.query_tiles;
    }
    const uint32_t lane_begin = sequence_cell + lane * cells.in_lane;
    const uint32_t lane_end = lane_begin + cells.in_lane;
    const uint32_t stop = lesser(end, lane_end);

    WorkRange segment;
    WorkTile& work = segment.work;
    work = make_work(problem, tiling, sequence, static_cast<int32_t>(query_tile),
                     teams.head_group_of(head_team, block));
    const bool whole = cell == lane_begin && stop == lane_end;
    if (!whole) {
      const uint32_t tile_of_cell_0 = tiling.tiles_touching(sequence.keys).begin - lane_begin;
      work.key_tiles = {greater(work.key_tiles.begin, static_cast<int32_t>(tile_of_cell_0 + cell)),
                        lesser(work.key_tiles.end, static_cast<int32_t>(tile_of_cell_0 + stop))};
      const uint32_t first_team = lane_begin / share;
      segment.cut(tiling, teams, block, first_team, teams.team_of(block) - first_team,
                  (lane_end - 1) / share - first_team + 1);
    }
    work.key_tiles = teams.part_of(work.key_tiles, block);
    cell = stop;
    return segment;
  }
};

// All of a KV head's query heads where they fit in `most_rows`, with as many queries as there can
// be.
inline Tiling make_decode_tiling(const Problem& problem, int32_t most_queries, int32_t most_rows,
                                 int32_t keys) {
  int32_t heads = lesser(problem.group(), most_rows);
  while (problem.group() % heads != 0) --heads;
  return {heads, clamp(most_queries, 1, most_rows / heads), keys, problem.q_heads / heads};
}

}  // namespace rapt::core
