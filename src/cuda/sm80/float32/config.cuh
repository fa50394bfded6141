// The tile sizes and shared memory of a variant of the float32 kernels.
#pragma once

#include "cuda/collective/shared_tile.cuh"
#include "cuda/sm80/float32/arguments.hpp"

namespace rapt::cuda::float32 {

// Rows of float16 terms: the high terms of Columns columns, and then the low ones.
template <int Rows, int Columns>
using TermTile = SharedTile<Rows, 2 * Columns>;

// A warp has 16 rows, and one slice of Columns columns of the head. A CTA has RowWarps warps for
// each slice, and as many slices as the head needs. The registers of ResidentWarps warps fit a
// multiprocessor. Instructions is WarpMatmuls or WarpgroupMatmuls.
template <class Instructions, int Columns, int RowWarps, int Keys, int ResidentWarps>
struct Config {
  using Matmuls = Instructions;
  static constexpr int kColumns = Columns;
  static constexpr int kRowWarps = RowWarps;
  static constexpr int kKeys = Keys;
  static constexpr int kWarpKeys = Keys / RowWarps;  // that a warp brings to shared memory
  static constexpr int kResidentWarps = ResidentWarps;
  static constexpr int kMostSlices =
      Columns == kWidestSlice ? core::lesser(ResidentWarps / RowWarps, float32::kMostSlices) : 1;
  static constexpr int kMostThreads = 32 * RowWarps * kMostSlices;
  // Few queries share a list, so only the lone warps have the code for lists.
  static constexpr bool kServesLists = RowWarps == 1;
  // The longer tiles leave registers only for Q's high terms.
  static constexpr bool kStoresLowQueries = Keys >= 64;

  using Tile = TermTile<Keys, Columns>;
  // A lone warp is done with K before it stores V, so one tile serves both.
  static constexpr int kTiles = RowWarps == 1 ? 1 : 2;

  // Q passes through the tiles and the scales before K does.
  struct alignas(Matmuls::kTileAlignment) Slice {
    char tiles[kTiles][Tile::kBytes];
    float scales[2][Keys];  // of K's rows, and of V's
    uint4 low_queries[RowWarps][kStoresLowQueries ? Columns / 16 * 32 : 1];
  };
  static_assert(16 * RowWarps <= kTiles * Keys);

  // Each warp's part of the dot products, where there are several slices.
  struct Exchange {
    float4 dots[RowWarps][Keys / 8 * 32];
  };

  // Above 48 KB, all launches of a kernel must ask for the same.
  static constexpr int shared_bytes(int slices) {
    if (RowWarps > 1) slices = kMostSlices;
    return slices * static_cast<int>(sizeof(Slice) + (slices > 1 ? sizeof(Exchange) : 0));
  }
};

}  // namespace rapt::cuda::float32
