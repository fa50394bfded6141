// The arithmetic of per-sequence splits, for batch_invariant and num_splits. A sequence's own keys
// decide the size of its splits. The CTA groups have stretches of stream-K's line, and each takes
// the splits that start in its stretch. cta_groups.hpp defines the terms.
#pragma once

#include "core/schedule/splits.hpp"
#include "cuda/scheduler/stream_k.hpp"

namespace rapt::cuda {

// Tensor cores round each addition toward zero, which over more keys would show in float16.
inline constexpr uint32_t kMostKeysInSplit = 1 << 19;

// The splits of one output tile that follow a work range in the same CTA.
struct FurtherSplits {
  uint32_t count = 0;
  uint32_t blocks = 0;   // of each
  int32_t end_tile = 0;  // the output tile's last key tile, plus 1
  uint32_t groups = 0;   // that have a split of the output tile

  // The key tile after the last of them.
  RAPT_SHARED int32_t end_after(const core::WorkTile& work) const {
    const int32_t end = work.key_tiles.end;
    return count == 0 ? end : core::lesser(end + static_cast<int32_t>(count * blocks), end_tile);
  }

  // Makes `range` the next one.
  RAPT_SHARED void take(const core::Tiling& tiling, WorkRange& range) {
    core::WorkTile& work = range.work;
    const int32_t begin = work.key_tiles.end;
    work.key_tiles = {begin, core::lesser(begin + static_cast<int32_t>(blocks), end_tile)};
    work.first_partial += work.queries.size() * tiling.heads;
    ++range.split, --count;
  }
};

struct SequenceSplits {
  uint32_t wanted = 0;        // for long keys; 0 where another scheduler is used
  uint32_t least_blocks = 0;  // in a split
  uint32_t most = 0;          // that the keys' capacity allows; each row has so many slots
  uint32_t most_rows = 0;     // in the live query tiles of one sequence
  uint32_t tile_cost = 0;     // idle blocks after each output tile, for its start and its end

  // For an output tile of `blocks` KV blocks, which is at least 1.
  RAPT_SHARED uint32_t blocks_in_split(uint32_t blocks, uint32_t block_keys) const {
    return core::clamp((blocks - 1) / wanted + 1, least_blocks, kMostKeysInSplit / block_keys);
  }

  // What a sequence adds to the line, from what it would add for stream-K. With no tile cost the
  // last split counts as a whole one. A query tile of padding counts as one block.
  RAPT_SHARED KvBlocks in_line(const core::Sequence& sequence, KvBlocks blocks,
                               const core::Tiling& tiling, const CtaGroups& groups) const {
    const uint32_t size = blocks_in_split(blocks.per_tile, tiling.keys);
    blocks.per_tile =
        tile_cost > 0 ? blocks.per_tile + tile_cost : core::round_up(blocks.per_tile, size);
    blocks.count =
        of_head_set(sequence, blocks, tiling) * (tiling.head_groups >> groups.member_bits);
    return blocks;
  }

  // The queries that may have partial results. Each has a counter for each head group.
  [[nodiscard]] int64_t queries_with_slots(const core::Problem& problem) const {
    return core::lesser(problem.query_capacity(), int64_t{problem.batch} * most_rows);
  }

  // A sequence's place among those. Both bounds grow by at least its rows, so the lesser does too.
  RAPT_SHARED uint32_t first_with_slots(const core::Problem& problem,
                                        const core::Sequence& sequence) const {
    const int64_t if_all_full = int64_t{sequence.index} * most_rows;
    return static_cast<uint32_t>(problem.queries.storage == core::Storage::packed
                                     ? core::lesser(sequence.first_query_row, if_all_full)
                                     : if_all_full);
  }

  // Like StreamKCursor::take: gives the first split that starts in what the cursor's stretch has of
  // an output tile, and moves past that part. Returns false if none starts there.
  RAPT_SHARED bool take(const core::Problem& problem, const core::Tiling& tiling,
                        const CtaGroups& groups, uint32_t cta, StreamKCursor<>& cursor,
                        WorkRange& range, FurtherSplits& further) const {
    const core::Sequence& sequence = cursor.sequence;
    const uint32_t per_tile = cursor.blocks.per_tile;
    const uint32_t per_set = of_head_set(sequence, cursor.blocks, tiling);
    uint32_t place = cursor.block - cursor.sequence_begin;
    const uint32_t head_set = place < per_set ? 0 : place / per_set;
    place -= head_set * per_set;
    const uint32_t live = live_tiles(sequence, tiling);
    const bool is_live = place < live * per_tile;
    uint32_t tile = 0;
    if (cursor.blocks.query_tiles > 1)
      tile = is_live ? place / per_tile : place - live * (per_tile - 1);
    const int32_t head_group = groups.head_group_of(head_set, cta);
    core::WorkTile& work = range.work;
    work = core::make_work(problem, tiling, sequence, static_cast<int32_t>(tile), head_group);
    if (!is_live) return ++cursor.block, true;

    const uint32_t blocks = core::greater(tiling.tiles_walked(sequence.keys).size(), 1);
    const uint32_t size = blocks_in_split(blocks, tiling.keys);
    const uint32_t splits = core::ceil_div(blocks, size);
    const uint32_t tile_begin = cursor.block - (place - tile * per_tile);
    const uint32_t first = core::ceil_div(cursor.block - tile_begin, size);
    cursor.block = core::lesser(cursor.end, tile_begin + per_tile);
    const uint32_t end = core::lesser(core::ceil_div(cursor.block - tile_begin, size), splits);
    if (first >= end) return false;

    const uint32_t spanned = (tile_begin + (splits - 1) * size) / cursor.blocks_per_group -
                             tile_begin / cursor.blocks_per_group + 1;
    further = {end - first - 1, size, work.key_tiles.end, core::lesser(splits, spanned)};
    const int32_t begin =
        core::lesser(work.key_tiles.begin + static_cast<int32_t>(first * size), further.end_tile);
    work.key_tiles = {begin, core::lesser(begin + static_cast<int32_t>(size), further.end_tile)};
    work.splits = static_cast<int32_t>(splits);
    range.split = static_cast<int32_t>(first);
    const uint32_t query = first_with_slots(problem, sequence) + work.queries.begin;
    const int32_t rows = slots_of_split(tiling, work);
    range.first_cta = static_cast<int32_t>(query * tiling.head_groups + head_group);
    range.first_slot = static_cast<int32_t>((query * problem.q_heads + head_group * rows) * most);
    work.first_partial = range.first_slot + range.split * rows;
    return true;
  }

  RAPT_SHARED static int32_t slots_of_split(const core::Tiling& tiling,
                                            const core::WorkTile& work) {
    return work.queries.size() * tiling.heads;
  }

  // The query tiles that are not all padding. Only those are split.
  RAPT_SHARED static uint32_t live_tiles(const core::Sequence& sequence,
                                         const core::Tiling& tiling) {
    return sequence.queries <= tiling.tokens ? core::lesser(sequence.queries, 1)
                                             : core::ceil_div(sequence.queries, tiling.tokens);
  }

  RAPT_SHARED static uint32_t of_head_set(const core::Sequence& sequence, const KvBlocks& line,
                                          const core::Tiling& tiling) {
    return line.query_tiles + live_tiles(sequence, tiling) * (line.per_tile - 1);
  }
};

// Under batch_invariant one long sequence gets about a split for each CTA of a large GPU, as far as
// one CTA can merge them quickly. Splits are larger for narrow rows, and for a main loop that
// starts each afresh.
inline SequenceSplits make_sequence_splits(const core::Problem& problem, const core::Tiling& tiling,
                                           bool loads_run_on = true) {
  constexpr int32_t kWorkRanges = 256;
  constexpr int32_t kMostMergedRows = 512;
  constexpr int32_t kFewestSplits = 8;
  const int32_t least_keys =
      loads_run_on && core::greater(problem.qk_dim, problem.v_dim) > 64 ? 256 : 512;
  SequenceSplits splits;
  if (problem.num_splits > 0) {
    splits.wanted = core::lesser(problem.num_splits, core::kMaxSplits);
    splits.least_blocks = 1;
  } else {
    splits.wanted = core::greater(
        core::lesser(kWorkRanges / tiling.head_groups, kMostMergedRows / tiling.heads),
        kFewestSplits);
    splits.least_blocks = least_keys / tiling.keys;
  }
  const int64_t keys = core::clamp<int64_t>(problem.keys.capacity, 1, core::kMaxTokens);
  splits.most = static_cast<uint32_t>(core::greater(
      core::lesser<int64_t>(core::ceil_div<int64_t>(keys, splits.least_blocks * tiling.keys),
                            splits.wanted),
      core::ceil_div<int64_t>(keys, kMostKeysInSplit)));
  splits.most_rows = core::lesser(core::lesser<int64_t>(problem.queries.capacity, core::kMaxTokens),
                                  core::round_up<int64_t>(problem.served.most, tiling.tokens));
  return splits;
}

}  // namespace rapt::cuda
