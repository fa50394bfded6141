// cuDNN's F8_128x4 order of MXFP8 scales: tiles of 128 rows by 4 blocks, 512 bytes each.
#pragma once

#include "core/problem.hpp"

namespace rapt::core {

struct ScaleTiles {
  static constexpr int64_t kRows = 128;
  static constexpr int64_t kBlocks = 4;
  static constexpr int64_t kBytes = kRows * kBlocks;

  View scales;  // its last two axes are the rows, and the blocks of each
  uint8_t* tiled = nullptr;
  int64_t tiled_stride = 0;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t rows = 0;
  int64_t blocks = 0;
  bool rows_outermost = false;  // before sequences and heads, as for blocks of tokens
  bool exporting = false;

  RAPT_SHARED int64_t bytes() const {
    return batch * heads * ceil_div(rows, kRows) * ceil_div(blocks, kBlocks) * kBytes;
  }
};

// Moves byte number `index` of the tiles, in or out. Padding is exported as 0.
struct MoveTiledScale {
  RAPT_SHARED static void run(const ScaleTiles& tiles, int64_t index) {
    const int64_t across = ceil_div(tiles.blocks, ScaleTiles::kBlocks);
    const int64_t down = ceil_div(tiles.rows, ScaleTiles::kRows);
    const int64_t matrices = tiles.batch * tiles.heads;
    const int64_t tile = index / ScaleTiles::kBytes;
    const int64_t byte = index % ScaleTiles::kBytes;
    const int64_t strip = tile / across;
    const int64_t matrix = tiles.rows_outermost ? strip % matrices : strip / down;
    const int64_t row_tile = tiles.rows_outermost ? strip / matrices : strip % down;
    // Within a tile, each 16 bytes hold 4 blocks of each of 4 rows that are 32 apart.
    const int64_t row = row_tile * ScaleTiles::kRows + byte / 4 % 4 * 32 + byte / 16;
    const int64_t block = tile % across * ScaleTiles::kBlocks + byte % 4;

    uint8_t& tiled = tiles.tiled[index * tiles.tiled_stride];
    if (row >= tiles.rows || block >= tiles.blocks) {
      if (tiles.exporting) tiled = 0;
      return;
    }
    const View& scales = tiles.scales;
    uint8_t& plain = static_cast<uint8_t*>(
        scales.data)[scales.offset(matrix / tiles.heads, matrix % tiles.heads, row) +
                     block * scales.dim_stride];
    if (tiles.exporting) {
      tiled = plain;
    } else {
      plain = tiled;
    }
  }
};

}  // namespace rapt::core
