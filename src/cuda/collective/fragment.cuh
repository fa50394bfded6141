// Where a lane's accumulators lie in a warp's 16 rows.
//
// mma.sync and wgmma agree on where they are: a lane's element i is in row lane / 4 + 8 * (i / 2 %
// 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda {

// The lane's element number n of its row `half`, and that element's column past the lane's first.
RAPT_DEVICE constexpr int element_of(int half, int n) { return n / 2 * 4 + half * 2 + n % 2; }
RAPT_DEVICE constexpr int column_of(int n) { return n / 2 * 8 + n % 2; }
RAPT_DEVICE int first_column() { return lane_id() % 4 * 2; }
RAPT_DEVICE int lane_row(int first_row, int half) { return first_row + lane_id() / 4 + 8 * half; }

// Over the lane's elements of its row `half`. Two chains, for the pipeline's sake.
template <int N, class Combine>
RAPT_DEVICE float reduce_row(const float (&values)[N], int half, Combine combine) {
  float even = values[element_of(half, 0)];
  float odd = values[element_of(half, 1)];
#pragma unroll
  for (int n = 2; n < N / 2; n += 2) {
    even = combine(even, values[element_of(half, n)]);
    odd = combine(odd, values[element_of(half, n + 1)]);
  }
  return combine(even, odd);
}

// What turns the dot products of the lane's two rows into scores.
struct RowScales {
  float of[2];
};

// Rows that see nothing borrow a live query, so that all their reads are legal.
RAPT_DEVICE Row scoring_row(const Job& job, const core::WorkTile& work, int tile_row) {
  Row row = find_row(job, work, tile_row);
  row.query = core::lesser(row.query, work.sequence.queries - 1);
  return row;
}

}  // namespace rapt::cuda
