// The register layout of an accumulator of 16 rows, on which mma.sync and wgmma agree.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda {

// Each quad (four neighbouring lanes) holds two rows, 8 apart, which are called r = 0 and r = 1. In
// every 8 columns a lane has two neighbours of each row. For lane 0:
//
//   column     0  1  ..  8  9  ..
//   row 0      0  1      4  5        <- the index i in the lane's float[N]
//   row 8      2  3      6  7
struct Fragment {
  // Which of the lane's two rows holds register i.
  static RAPT_DEVICE constexpr int row(int i) { return i / 2 % 2; }
  // The register that holds the lane's nth element of row r.
  static RAPT_DEVICE constexpr int index(int r, int n) { return n / 2 * 4 + r * 2 + n % 2; }
  // The column of a row's nth element, counted from first_column().
  static RAPT_DEVICE constexpr int column(int n) { return n / 2 * 8 + n % 2; }
  static RAPT_DEVICE int first_column() { return lane_id() % 4 * 2; }
  // Where the lane's row r is in the tile, if the warp's rows start at `first_row`.
  static RAPT_DEVICE int tile_row(int first_row, int r) {
    return first_row + lane_id() / 4 + 8 * r;
  }
};

// Reduces the lane's elements of its row `r`, in two independent series whose latencies overlap.
template <int N, class Combine>
RAPT_DEVICE float reduce_row(const float (&values)[N], int r, Combine combine) {
  float even = values[Fragment::index(r, 0)];
  float odd = values[Fragment::index(r, 1)];
#pragma unroll
  for (int n = 2; n < N / 2; n += 2) {
    even = combine(even, values[Fragment::index(r, n)]);
    odd = combine(odd, values[Fragment::index(r, n + 1)]);
  }
  return combine(even, odd);
}

// What turns the dot products of the lane's two rows into scores.
struct RowScales {
  float of[2];
};

// A row that sees nothing borrows a valid query, so that its reads of the mask are legal.
RAPT_DEVICE Row scoring_row(const Job& job, const core::WorkTile& work, int tile_row) {
  Row row = find_row(job, work, tile_row);
  row.query = core::lesser(row.query, work.sequence.queries - 1);
  return row;
}

}  // namespace rapt::cuda
