// A decode's schedule where its lanes are about equally long: each has the same number of teams to
// itself. A block then has one segment at most, and finds it without counting the batch's cells.
#pragma once

#include "cuda/scheduler/stream_k.hpp"

namespace rapt::core {

// For a batch whose sequences all have the same query tiles.
struct FixedSplit {
  uint32_t each = 0;  // teams for each lane; 0 where the lanes are more than the teams
  uint32_t lanes = 0;
  uint32_t query_tiles = 0;  // of one sequence
  uint32_t sequence_lanes = 0;
  uint32_t cut_cells = 0;  // adding up a cut lane, or a second segment, costs a block so many

  // Whether the longest lane ends about as soon as equal shares would.
  RAPT_SHARED bool suit(const CtaGroups& teams, uint32_t longest,
                        uint32_t one_of_each_sequence) const {
    const uint64_t cells = uint64_t{one_of_each_sequence} * sequence_lanes;
    const uint32_t spared = each * cut_cells << teams.cluster_bits;
    return longest <= spared || uint64_t{longest - spared} * 7 * teams.count <= cells * 8 * each;
  }
};

inline FixedSplit make_seats(const Problem& problem, const Tiling& tiling, const CtaGroups& teams,
                             uint32_t cut_cells) {
  const int64_t query_tiles = ceil_div<int64_t>(problem.queries.capacity, tiling.tokens);
  const int64_t sequence_lanes = query_tiles * (tiling.head_groups >> teams.member_bits);
  const int64_t lanes = sequence_lanes * problem.batch;
  if (lanes == 0 || lanes > teams.count) return {};
  return {static_cast<uint32_t>(teams.count / lanes), static_cast<uint32_t>(lanes),
          static_cast<uint32_t>(query_tiles), static_cast<uint32_t>(sequence_lanes), cut_cells};
}

// The first blocks have every lane's first part, since they start soonest.
class Seat {
 public:
  RAPT_SHARED Seat(const FixedSplit& seats, const CtaGroups& teams, uint32_t block)
      : block_(block),
        part_(teams.team_of(block) / seats.lanes),
        lane_(teams.team_of(block) - part_ * seats.lanes),
        sequence_(lane_ / seats.sequence_lanes) {}

  RAPT_SHARED int32_t sequence() const { return static_cast<int32_t>(sequence_); }

  // Returns false if the lane has no use for this block.
  RAPT_SHARED bool find_segment(const Problem& problem, const Tiling& tiling,
                                const FixedSplit& seats, const CtaGroups& teams,
                                const Sequence& sequence, WorkRange& segment) const {
    const uint32_t in_sequence = lane_ - sequence_ * seats.sequence_lanes;
    const uint32_t head_team =
        seats.query_tiles == 1 ? in_sequence : in_sequence / seats.query_tiles;
    WorkTile& work = segment.work;
    work = make_work(problem, tiling, sequence,
                     static_cast<int32_t>(in_sequence - head_team * seats.query_tiles),
                     teams.head_group_of(head_team, block_));
    const auto cells = static_cast<uint32_t>(work.key_tiles.size());
    const uint32_t turns = (cells + teams.cluster_size() - 1) >> teams.cluster_bits;
    const uint32_t part_turns = (turns + seats.each - 1) / seats.each;
    if (turns > part_turns + seats.cut_cells) {
      const uint32_t least = turns > 256 ? 4 : least_share(turns);  // over 128 parts are slow too
      const uint32_t share = greater(part_turns, least) << teams.cluster_bits;
      const uint32_t parts = (cells + share - 1) / share;
      const uint32_t begin = work.key_tiles.begin + part_ * share;
      work.key_tiles = {static_cast<int32_t>(begin),
                        lesser(work.key_tiles.end, static_cast<int32_t>(begin + share))};
      segment.cut(tiling, teams, block_, lane_ * seats.each, part_, parts);
    }
    work.key_tiles = teams.part_of(work.key_tiles, block_);
    return part_ < static_cast<uint32_t>(work.splits);
  }

 private:
  uint32_t block_;
  uint32_t part_;
  uint32_t lane_;
  uint32_t sequence_;
};

}  // namespace rapt::core
