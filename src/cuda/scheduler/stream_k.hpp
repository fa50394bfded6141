// The arithmetic of stream-K. All KV blocks of the batch form one line, and each CTA group takes an
// equally long stretch of it. A stretch may start and end inside an output tile, whose partial
// results the fix-up then merges. cta_groups.hpp defines the terms.
#pragma once

#include "cuda/scheduler/cta_groups.hpp"

namespace rapt::cuda {

// What one sequence adds to the line.
struct KvBlocks {
  uint32_t query_tiles = 0;
  uint32_t per_tile = 0;  // in each output tile
  uint32_t count = 0;
};

// Walks through one CTA's stretch of the line, a work range at a time. Each output tile begins with
// TileCost idle blocks, which stand for the time that it takes to start and to finish one.
template <uint32_t TileCost = 0>
struct StreamKCursor {
  core::Sequence sequence;
  core::TokensBefore before;
  KvBlocks blocks;              // of `sequence`
  uint32_t sequence_begin = 0;  // its first block in the line
  uint32_t blocks_per_group = 1;
  uint32_t block = 0;  // the next one
  uint32_t end = 0;

  // A sequence without keys still has one block in each output tile, so that a CTA writes its
  // zeros.
  RAPT_SHARED static KvBlocks blocks_of(const core::Sequence& sequence, const core::Tiling& tiling,
                                        const CtaGroups& groups) {
    const uint32_t tiles = sequence.rows <= tiling.tokens ? core::lesser(sequence.rows, 1)
                                                          : tiling.query_tiles(sequence);
    const uint32_t per_tile =
        core::greater(tiling.tiles_walked(sequence.keys).size(), 1) + TileCost;
    return {tiles, per_tile, tiles * (tiling.head_groups >> groups.member_bits) * per_tile};
  }

  RAPT_SHARED void start(uint32_t batch_blocks, const CtaGroups& groups, uint32_t cta) {
    if (groups.cluster_bits > 0) {
      // As many groups for each output tile as leave a block to each CTA.
      const uint32_t each =
          core::greater(batch_blocks / (groups.output_tiles << groups.cluster_bits), 1U);
      blocks_per_group = core::greater(
          core::ceil_div(batch_blocks, core::lesser(each * groups.output_tiles, groups.count)), 1U);
    } else {
      blocks_per_group = core::greater(core::ceil_div(batch_blocks, groups.count),
                                       least_blocks_per_group(batch_blocks));
      if constexpr (TileCost > 0) prefer_whole_tiles(batch_blocks, groups);
    }
    block = groups.group_of(cta) * blocks_per_group;
    end = core::lesser(block + blocks_per_group, batch_blocks);
  }

  RAPT_SHARED bool done() const { return block >= end; }

  // Moves on to the sequence that holds `block`.
  RAPT_SHARED void seek(const core::Problem& problem, const core::Tiling& tiling,
                        const CtaGroups& groups) {
    while (block - sequence_begin >= blocks.count) {
      sequence_begin += blocks.count;
      before = core::step_past(problem, sequence.index, before);
      sequence = core::find_sequence(problem, sequence.index + 1, before);
      blocks = blocks_of(sequence, tiling, groups);
    }
  }

  // Fills in a range that holds the cursor's sequence, and moves past it. Returns false where the
  // stretch ends among a tile's idle blocks.
  RAPT_SHARED bool take(const core::Problem& problem, const core::Tiling& tiling,
                        const CtaGroups& groups, uint32_t cta, WorkRange& range) {
    uint32_t output_tile = 0;
    uint32_t query_tile = 0;
    uint32_t head_set = 0;
    if (block - sequence_begin >= blocks.per_tile) {
      output_tile = (block - sequence_begin) / blocks.per_tile;
      query_tile = output_tile % blocks.query_tiles;
      head_set = output_tile / blocks.query_tiles;
    }
    const uint32_t tile_begin = sequence_begin + output_tile * blocks.per_tile + TileCost;
    const uint32_t tile_end = tile_begin + blocks.per_tile - TileCost;
    const uint32_t first = TileCost > 0 ? core::greater(block, tile_begin) : block;
    const uint32_t stop = block = core::lesser(end, tile_end);
    if (TileCost > 0 && stop <= first) return false;

    core::WorkTile& work = range.work;
    core::set_tile(problem, tiling, static_cast<int32_t>(query_tile),
                   groups.head_group_of(head_set, cta), work);
    const bool whole = first == tile_begin && stop == tile_end;
    if (!whole) {
      const uint32_t to_key_tile = tiling.tiles_walked(sequence.keys).begin - tile_begin;
      work.key_tiles = core::intersect(work.key_tiles, {static_cast<int32_t>(to_key_tile + first),
                                                        static_cast<int32_t>(to_key_tile + stop)});
      const uint32_t first_group = tile_begin / blocks_per_group;
      range.set_split(tiling, groups, cta, first_group, groups.group_of(cta) - first_group,
                      (tile_end - 1) / blocks_per_group - first_group + 1);
    }
    work.key_tiles = groups.part_of(work.key_tiles, cta);
    return true;
  }

  RAPT_SHARED WorkRange next(const core::Problem& problem, const core::Tiling& tiling,
                             const CtaGroups& groups, uint32_t cta) {
    static_assert(TileCost == 0, "otherwise there may be no range");
    seek(problem, tiling, groups);
    WorkRange range;
    range.work.sequence = sequence;
    take(problem, tiling, groups, cta, range);
    return range;
  }

 private:
  // Where the tiles seem to be equally long, a few more blocks for some groups spare the fix-up.
  RAPT_SHARED void prefer_whole_tiles(uint32_t batch_blocks, const CtaGroups& groups) {
    constexpr uint32_t kFixupBlocks = 4;
    const uint32_t mean = batch_blocks / groups.output_tiles;
    if (mean == 0 || mean * groups.output_tiles != batch_blocks) return;
    const uint32_t whole = core::round_up(blocks_per_group, mean);
    if (whole <= blocks_per_group + TileCost + kFixupBlocks) blocks_per_group = whole;
  }
};

}  // namespace rapt::cuda
