// The arithmetic of fixed split-KV, for batches with fewer output tiles than CTA groups. Each tile
// has some groups to itself: as many as every other, or a number in proportion to its keys. A CTA
// then has one work range at most. cta_groups.hpp defines the terms.
#pragma once

#include <cmath>

#include "cuda/scheduler/cta_groups.hpp"

namespace rapt::cuda {

// About whole * part / parts, with no division. It never falls as `part` grows, and is exact at
// both ends.
RAPT_SHARED uint32_t share_of(uint32_t whole, uint32_t part, uint32_t parts) {
  const float each = static_cast<float>(whole) / static_cast<float>(parts);
  const auto share = static_cast<uint32_t>(fmaf(static_cast<float>(part), each, 0.5F));
  return part >= parts ? whole : core::lesser(share, whole);
}

// The most keys that one query tile can see.
inline int64_t most_keys_in_reach(const core::Problem& problem, const core::Tiling& tiling) {
  return core::lesser(problem.keys.capacity, problem.left + tiling.tokens);
}

// The output tile that a CTA works on, among those of its sequence, and the tile's groups.
struct FixedSplitPlace {
  uint32_t sequence = 0;
  uint32_t head_set = 0;
  uint32_t first_group = 0;  // names the tile's slots and counters
  uint32_t groups = 0;
  uint32_t split = 0;  // if it is not below `groups`, the CTA has no part in this sequence
};

// For a batch whose sequences have one query tile at most.
struct FixedSplit {
  enum class Rule : uint8_t { none, equal, proportional };

  uint32_t groups_per_tile = 0;  // 0 where there are more output tiles than groups
  uint32_t output_tiles = 0;
  uint32_t sequence_tiles = 0;  // the output tiles of one sequence
  uint32_t spare_groups = 0;    // for each of those, once every sequence has one
  uint32_t split_cost = 0;      // what a fix-up or a second work range costs a CTA, in KV blocks
  bool is_chosen = false;       // by the host, which knows that all sequences are alike

  // The rule that ends sooner, unless stream-K would end well before it. The longest output tile
  // has `longest` KV blocks, and the batch has `blocks`.
  RAPT_SHARED Rule rule_for(const CtaGroups& groups, uint32_t longest, uint32_t blocks) const {
    const auto each = [](uint32_t some, uint32_t among) {
      return static_cast<float>(some) / static_cast<float>(among);
    };
    const float equal = each(longest, groups_per_tile);
    const float in_proportion =
        spare_groups > 0 ? each(blocks, spare_groups * sequence_tiles) : equal;
    const float stream_k = each(blocks, groups.count) * (8.F / kLeastBusyEighths) +
                           static_cast<float>(split_cost << groups.cluster_bits);
    if (core::lesser(equal, in_proportion) > stream_k) return Rule::none;
    return equal <= in_proportion ? Rule::equal : Rule::proportional;
  }

  // The first CTAs start soonest, so they have every tile's split 0.
  RAPT_SHARED FixedSplitPlace equal_place(uint32_t group) const {
    const uint32_t split = group / output_tiles;
    const uint32_t tile = group - split * output_tiles;
    const uint32_t sequence = sequence_tiles == 1 ? tile : tile / sequence_tiles;
    return {sequence, tile - sequence * sequence_tiles, tile * groups_per_tile, groups_per_tile,
            split};
  }

  // For a sequence that has the KV blocks from `begin` to `end` of the batch's `blocks`.
  RAPT_SHARED FixedSplitPlace proportional_place(uint32_t group, uint32_t sequence, uint32_t begin,
                                                 uint32_t end, uint32_t blocks) const {
    const uint32_t among_tiles = sequence_tiles == 1 ? group : group / sequence_tiles;
    const uint32_t head_set = group - among_tiles * sequence_tiles;
    const uint32_t first = sequence + share_of(spare_groups, begin, blocks);
    const uint32_t groups = sequence + 1 + share_of(spare_groups, end, blocks) - first;
    return {sequence, head_set, first * sequence_tiles + head_set * groups, groups,
            among_tiles - first};
  }

  // Returns false if the output tile has no rows, or is too short to need this CTA.
  RAPT_SHARED bool find_range(const core::Problem& problem, const core::Tiling& tiling,
                              const CtaGroups& groups, uint32_t cta, const FixedSplitPlace& place,
                              const core::Sequence& sequence, WorkRange& range) const {
    core::WorkTile& work = range.work;
    work = core::make_work(problem, tiling, sequence, 0, groups.head_group_of(place.head_set, cta));
    // The same, in fewer instructions: the only query tile sees all the readable keys.
    work.queries = {0, sequence.rows};
    work.key_tiles = tiling.tiles_touching(sequence.keys);
    const auto blocks = static_cast<uint32_t>(work.key_tiles.size());
    // A CTA's KV blocks, without and with splitting.
    const uint32_t unsplit = (blocks + groups.cluster_size() - 1) >> groups.cluster_bits;
    const uint32_t if_split = (unsplit + place.groups - 1) / place.groups;
    if (unsplit > if_split + split_cost) {
      constexpr uint32_t kMostQuickSplits = 128;
      const uint32_t least = unsplit > 2 * kMostQuickSplits ? 4 : least_blocks_per_group(unsplit);
      const uint32_t per_split = core::greater(if_split, least) << groups.cluster_bits;
      const uint32_t splits = (blocks + per_split - 1) / per_split;
      const uint32_t begin = work.key_tiles.begin + place.split * per_split;
      work.key_tiles = {static_cast<int32_t>(begin),
                        core::lesser(work.key_tiles.end, static_cast<int32_t>(begin + per_split))};
      range.set_split(tiling, groups, cta, place.first_group, place.split, splits);
    }
    work.key_tiles = groups.part_of(work.key_tiles, cta);
    return sequence.rows > 0 && place.split < static_cast<uint32_t>(work.splits);
  }
};

inline FixedSplit make_fixed_split(const core::Problem& problem, const core::Tiling& tiling,
                                   const CtaGroups& groups, uint32_t split_cost) {
  const uint32_t sequence_tiles = tiling.head_groups >> groups.member_bits;
  const int64_t tiles = int64_t{sequence_tiles} * problem.batch;
  if (tiles == 0 || tiles > groups.count) return {};
  return {static_cast<uint32_t>(groups.count / tiles), static_cast<uint32_t>(tiles), sequence_tiles,
          groups.count / sequence_tiles - problem.batch, split_cost};
}

}  // namespace rapt::cuda
