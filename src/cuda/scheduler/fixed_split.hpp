// The arithmetic of fixed split-KV, for output tiles that are short or about equally long. Each has
// the same number of CTA groups to itself. A CTA then has one work range at most, and finds it
// without counting the batch's KV blocks. cta_groups.hpp defines the terms.
#pragma once

#include "cuda/scheduler/cta_groups.hpp"

namespace rapt::cuda {

// For a batch whose sequences all have the same query tiles.
struct FixedSplit {
  uint32_t groups_per_tile = 0;  // 0 where there are more output tiles than groups
  uint32_t output_tiles = 0;
  uint32_t query_tiles = 0;     // of one sequence
  uint32_t sequence_tiles = 0;  // the output tiles of one sequence
  uint32_t split_cost = 0;      // what a fix-up or a second work range costs a CTA, in KV blocks

  // Whether the longest output tile ends about as soon as stream-K would. It has `longest` KV
  // blocks, and one output tile of each sequence add up to `total`.
  RAPT_SHARED bool suits(const CtaGroups& groups, uint32_t longest, uint32_t total) const {
    const uint64_t blocks = uint64_t{total} * sequence_tiles;
    const uint32_t saved = groups_per_tile * split_cost << groups.cluster_bits;
    // (longest - saved) / groups_per_tile is this schedule's time, and blocks / count stream-K's.
    return longest <= saved || uint64_t{longest - saved} * kLeastBusyEighths * groups.count <=
                                   blocks * 8 * groups_per_tile;
  }
};

inline FixedSplit make_fixed_split(const core::Problem& problem, const core::Tiling& tiling,
                                   const CtaGroups& groups, uint32_t split_cost) {
  const int64_t query_tiles = core::ceil_div<int64_t>(problem.queries.capacity, tiling.tokens);
  const int64_t sequence_tiles = query_tiles * (tiling.head_groups >> groups.member_bits);
  const int64_t tiles = sequence_tiles * problem.batch;
  if (tiles == 0 || tiles > groups.count) return {};
  return {static_cast<uint32_t>(groups.count / tiles), static_cast<uint32_t>(tiles),
          static_cast<uint32_t>(query_tiles), static_cast<uint32_t>(sequence_tiles), split_cost};
}

// A CTA's output tile and split. The first CTAs start soonest, so they have every tile's split 0.
class FixedSplitPlace {
 public:
  RAPT_SHARED FixedSplitPlace(const FixedSplit& fixed, const CtaGroups& groups, uint32_t cta)
      : cta_(cta),
        split_(groups.group_of(cta) / fixed.output_tiles),
        output_tile_(groups.group_of(cta) - split_ * fixed.output_tiles),
        sequence_(output_tile_ / fixed.sequence_tiles) {}

  RAPT_SHARED int32_t sequence() const { return static_cast<int32_t>(sequence_); }

  // Returns false if the output tile is too short to need this CTA.
  RAPT_SHARED bool find_range(const core::Problem& problem, const core::Tiling& tiling,
                              const FixedSplit& fixed, const CtaGroups& groups,
                              const core::Sequence& sequence, WorkRange& range) const {
    const uint32_t in_sequence = output_tile_ - sequence_ * fixed.sequence_tiles;
    const uint32_t head_set =
        fixed.query_tiles == 1 ? in_sequence : in_sequence / fixed.query_tiles;
    core::WorkTile& work = range.work;
    work = core::make_work(problem, tiling, sequence,
                           static_cast<int32_t>(in_sequence - head_set * fixed.query_tiles),
                           groups.head_group_of(head_set, cta_));
    const auto blocks = static_cast<uint32_t>(work.key_tiles.size());
    // A CTA's KV blocks, without and with splitting.
    const uint32_t unsplit = (blocks + groups.cluster_size() - 1) >> groups.cluster_bits;
    const uint32_t if_split = (unsplit + fixed.groups_per_tile - 1) / fixed.groups_per_tile;
    if (unsplit > if_split + fixed.split_cost) {
      constexpr uint32_t kMostQuickSplits = 128;
      const uint32_t least = unsplit > 2 * kMostQuickSplits ? 4 : least_blocks_per_group(unsplit);
      const uint32_t per_split = core::greater(if_split, least) << groups.cluster_bits;
      const uint32_t splits = (blocks + per_split - 1) / per_split;
      const uint32_t begin = work.key_tiles.begin + split_ * per_split;
      work.key_tiles = {static_cast<int32_t>(begin),
                        core::lesser(work.key_tiles.end, static_cast<int32_t>(begin + per_split))};
      range.set_split(tiling, groups, cta_, output_tile_ * fixed.groups_per_tile, split_, splits);
    }
    work.key_tiles = groups.part_of(work.key_tiles, cta_);
    return split_ < static_cast<uint32_t>(work.splits);
  }

 private:
  uint32_t cta_;
  uint32_t split_;
  uint32_t output_tile_;
  uint32_t sequence_;
};

}  // namespace rapt::cuda
