// What stream-K and fixed split-KV have in common. docs/kernels/sm80_decode.md has diagrams.
//
//   worker       a CTA, or a cluster of CTAs that divide its keys
//   CTA group    up to 8 workers, its members, which read neighbouring heads of the same tokens at
//                the same time, because that suits DRAM
//   output tile  one query tile of the head groups that a CTA group covers at once
//   KV block     one key tile of an output tile: the unit of work
//   work range   the consecutive KV blocks of one output tile that one CTA group gets
//
// One GPU thread runs the device code here while the rest wait, so it counts in 32 bits and avoids
// divisions.
#pragma once

#include <bit>
#include <numeric>

#include "core/schedule/tiling.hpp"

namespace rapt::cuda {

struct CtaGroups {
  uint32_t count = 0;
  uint32_t member_bits = 0;   // a group has 2^member_bits workers, which divides the head groups
  uint32_t cluster_bits = 0;  // a worker has 2^cluster_bits CTAs
  uint32_t output_tiles = 0;  // the likely number; with clusters, `count` is a multiple of it

  RAPT_SHARED uint32_t members() const { return 1U << member_bits; }
  RAPT_SHARED uint32_t workers() const { return count << member_bits; }
  RAPT_SHARED uint32_t cluster_size() const { return 1U << cluster_bits; }
  RAPT_SHARED uint32_t ctas() const { return workers() << cluster_bits; }
  RAPT_SHARED uint32_t worker_of(uint32_t cta) const { return cta >> cluster_bits; }
  RAPT_SHARED uint32_t rank_of(uint32_t cta) const { return cta & (cluster_size() - 1); }
  RAPT_SHARED uint32_t group_of(uint32_t cta) const { return worker_of(cta) >> member_bits; }
  RAPT_SHARED uint32_t member_of(uint32_t cta) const { return worker_of(cta) & (members() - 1); }

  // The CTA's own head group, where its group covers the nth set of them.
  RAPT_SHARED int32_t head_group_of(uint32_t head_set, uint32_t cta) const {
    return static_cast<int32_t>((head_set << member_bits) + member_of(cta));
  }

  // The CTA's nearly equal part of what its cluster has.
  RAPT_SHARED core::Range part_of(core::Range whole, uint32_t cta) const {
    const auto size = static_cast<uint32_t>(whole.size());
    const uint32_t rank = rank_of(cta);
    return {whole.begin + static_cast<int32_t>(size * rank >> cluster_bits),
            whole.begin + static_cast<int32_t>(size * (rank + 1) >> cluster_bits)};
  }
};

// Memory is the bound, so an even schedule is worth an eighth of the GPU's CTAs standing idle.
inline constexpr int kLeastBusyEighths = 7;

// The slots for partial results that a launch may use: a worker has two split work ranges at most.
inline int64_t partial_slots(const core::Tiling& tiling, const CtaGroups& groups) {
  return int64_t{2} * groups.workers() * tiling.rows();
}

inline uint32_t member_bits_for(const core::Tiling& tiling, uint32_t workers) {
  constexpr int32_t kMostMembers = 8;
  const auto members = static_cast<uint32_t>(std::gcd(tiling.head_groups, kMostMembers));
  return static_cast<uint32_t>(std::bit_width(core::lesser(members, workers)) - 1);
}

// `query_tiles` is the batch's likely total. Where few CTAs must idle for it, the groups are a
// multiple or a divisor of the output tiles, so that tiles of equal length need the fewest splits.
inline CtaGroups form_groups(const core::Tiling& tiling, int64_t query_tiles,
                             int64_t most_tile_blocks, uint32_t ctas) {
  const uint32_t bits = member_bits_for(tiling, ctas);
  const int64_t tiles = query_tiles * (tiling.head_groups >> bits);
  const int64_t most =
      core::lesser<int64_t>(ctas >> bits, tiles * core::greater<int64_t>(most_tile_blocks, 1));
  const int64_t even =
      tiles > most ? core::ceil_div(tiles, core::ceil_div(tiles, most)) : most / tiles * tiles;
  return {static_cast<uint32_t>(even * 8 >= most * kLeastBusyEighths ? even : most), bits};
}

// Groups made of at most `clusters` clusters, the same number for each output tile, or none if
// there are too few clusters. A tile is split only where each CTA still gets a KV block.
inline CtaGroups form_cluster_groups(const core::Tiling& tiling, int64_t query_tiles,
                                     int64_t most_tile_blocks, uint32_t cluster_bits,
                                     uint32_t clusters) {
  if (query_tiles * tiling.head_groups > clusters) return {};
  const uint32_t bits = member_bits_for(tiling, clusters);
  const auto tiles = static_cast<uint32_t>(query_tiles * (tiling.head_groups >> bits));
  const auto each =
      core::clamp<int64_t>(most_tile_blocks >> cluster_bits, 1, (clusters >> bits) / tiles);
  return {tiles * static_cast<uint32_t>(each), bits, cluster_bits, tiles};
}

// One CTA's part of a work range, and where its result goes if the output tile is split.
struct WorkRange {
  core::WorkTile work;
  int32_t split = 0;
  // The CTA of this member and rank that has split 0. No other split tile starts there, so it
  // names the tile's counter.
  int32_t first_cta = 0;
  int32_t first_slot = 0;  // of split 0's partial results; each split has tiling.rows() slots

  // A tile with n splits starts at least n - 1 groups before the next split tile, so the slots
  // 2 * first_group + split are its own.
  RAPT_SHARED void set_split(const core::Tiling& tiling, const CtaGroups& groups, uint32_t cta,
                             uint32_t first_group, uint32_t own_split, uint32_t splits) {
    const uint32_t member = groups.member_of(cta);
    work.splits = static_cast<int32_t>(splits);
    split = static_cast<int32_t>(own_split);
    first_cta = static_cast<int32_t>(
        (((first_group << groups.member_bits) + member) << groups.cluster_bits) +
        groups.rank_of(cta));
    first_slot = static_cast<int32_t>(2 * (member * groups.count + first_group)) * tiling.rows();
    work.first_partial = first_slot + split * tiling.rows();
  }
};

// The fewest KV blocks that a group gets, out of `blocks`. Past 16 splits, the fix-up takes longer
// than a second block does. A third could split tiles that the host takes to be whole.
RAPT_SHARED uint32_t least_blocks_per_group(uint32_t blocks) {
  constexpr uint32_t kMostCheapSplits = 16;
  return blocks > kMostCheapSplits ? 2 : 1;
}

// All of a KV head's query heads where they fit in `most_rows`, with as many queries as fit too.
inline core::Tiling make_decode_tiling(const core::Problem& problem, int32_t most_queries,
                                       int32_t most_rows, int32_t keys,
                                       int32_t most_heads = INT32_MAX) {
  const int32_t heads = core::most_heads_in(problem, core::lesser(most_rows, most_heads));
  return core::tiling_of(problem, heads, core::clamp(most_queries, 1, most_rows / heads), keys);
}

}  // namespace rapt::cuda
