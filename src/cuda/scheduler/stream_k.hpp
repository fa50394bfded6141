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

// A sequence without keys still has one block in each output tile, so that a CTA writes its zeros.
RAPT_SHARED KvBlocks kv_blocks_of(const core::Sequence& sequence, const core::Tiling& tiling,
                                  const CtaGroups& groups) {
  const uint32_t tiles = sequence.rows <= tiling.tokens ? core::lesser(sequence.rows, 1)
                                                        : tiling.query_tiles(sequence);
  const uint32_t per_tile = core::greater(tiling.tiles_touching(sequence.keys).size(), 1);
  return {tiles, per_tile, tiles * (tiling.head_groups >> groups.member_bits) * per_tile};
}

// Walks through one CTA's stretch of the line, a work range at a time.
struct StreamKCursor {
  core::Sequence sequence;
  core::TokensBefore before;
  KvBlocks blocks;              // of `sequence`
  uint32_t sequence_begin = 0;  // its first block in the line
  uint32_t blocks_per_group = 1;
  uint32_t block = 0;  // the next one
  uint32_t end = 0;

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
    }
    block = groups.group_of(cta) * blocks_per_group;
    end = core::lesser(block + blocks_per_group, batch_blocks);
  }

  RAPT_SHARED bool done() const { return block >= end; }

  RAPT_SHARED WorkRange next(const core::Problem& problem, const core::Tiling& tiling,
                             const CtaGroups& groups, uint32_t cta) {
    // Find the sequence, and then the output tile, that holds `block`.
    while (block - sequence_begin >= blocks.count) {
      sequence_begin += blocks.count;
      before = core::step_past(problem, sequence.index, before);
      sequence = core::find_sequence(problem, sequence.index + 1, before);
      blocks = kv_blocks_of(sequence, tiling, groups);
    }
    uint32_t output_tile = 0;
    uint32_t query_tile = 0;
    uint32_t head_set = 0;
    if (block - sequence_begin >= blocks.per_tile) {
      output_tile = (block - sequence_begin) / blocks.per_tile;
      query_tile = output_tile % blocks.query_tiles;
      head_set = output_tile / blocks.query_tiles;
    }
    const uint32_t tile_begin = sequence_begin + output_tile * blocks.per_tile;
    const uint32_t tile_end = tile_begin + blocks.per_tile;
    const uint32_t stop = core::lesser(end, tile_end);

    WorkRange range;
    core::WorkTile& work = range.work;
    work = core::make_work(problem, tiling, sequence, static_cast<int32_t>(query_tile),
                           groups.head_group_of(head_set, cta));
    const bool whole = block == tile_begin && stop == tile_end;
    if (!whole) {
      const uint32_t to_key_tile = tiling.tiles_touching(sequence.keys).begin - tile_begin;
      work.key_tiles = {
          core::greater(work.key_tiles.begin, static_cast<int32_t>(to_key_tile + block)),
          core::lesser(work.key_tiles.end, static_cast<int32_t>(to_key_tile + stop))};
      const uint32_t first_group = tile_begin / blocks_per_group;
      range.set_split(tiling, groups, cta, first_group, groups.group_of(cta) - first_group,
                      (tile_end - 1) / blocks_per_group - first_group + 1);
    }
    work.key_tiles = groups.part_of(work.key_tiles, cta);
    block = stop;
    return range;
  }
};

}  // namespace rapt::cuda
