// Q and K in shared memory as they are stored, and their block-scaled dot products.
#pragma once

#include "cuda/collective/fragment.cuh"
#include "cuda/sm120/prefill/rows.cuh"

namespace rapt::cuda::sm120 {

// Scales may have any stride and alignment, so they pass through registers. Fetching them a tile
// ahead hides the wait.
template <int Count>
struct FetchedScales {
  uint32_t bytes[Count];
};

template <int Rows, int Dim>
struct alignas(128) BlockedRows {
  using Tile = SharedTile<Rows, Dim, 1>;
  static constexpr int kSteps = Dim / core::kScaleBlock;
  static constexpr int kWords = core::ceil_div(kSteps, 4);
  using Fetched = FetchedScales<kWords>;

  char fp8[Tile::kBytes];
  uint32_t scales[Rows][kWords];

  RAPT_DEVICE Tile tile() const { return {ptx::shared_address(fp8)}; }

  // The warp starts to copy 8 rows; lane i gives row i % 8.
  RAPT_DEVICE Fetched fetch(int first_row, StoredRow row, const core::Operand& operand, int dim) {
    tile().template copy_rows<kWarpLoads>(first_row, row.fp8, dim);
    Fetched fetched;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      fetched.bytes[word] = row.scale(operand, 4 * word + lane_id() / kWarpLoads,
                                      core::ceil_div(dim, core::kScaleBlock));
    return fetched;
  }

  RAPT_DEVICE void place(int first_row, const Fetched& fetched) {
    auto* row = reinterpret_cast<uint8_t*>(scales[first_row + lane_id() % kWarpLoads]);
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      row[4 * word + lane_id() / kWarpLoads] = fetched.bytes[word];
  }

  RAPT_DEVICE ptx::ScaleByte scale(int row, int step) const {
    return {scales[row][step / 4], static_cast<uint16_t>(step % 4)};
  }
};

// Adds the dot products of 16 queries from `first_row` with 2N keys from `first_key`.
template <core::Element Q, core::Element K, int N, class Queries, class Keys>
RAPT_DEVICE void add_dot_products(float (&scores)[N], const Queries& queries, int first_row,
                                  const Keys& keys, int first_key) {
#pragma unroll
  for (int step = 0; step < Queries::kSteps; ++step) {
    uint32_t a[4];
    ptx::load_matrices(a, queries.tile().fragment(first_row, step));
    const ptx::ScaleByte a_scale =
        queries.scale(Fragment::tile_row(first_row, lane_id() % 2), step);
#pragma unroll
    for (int key = 0; key < 2 * N; key += 16) {
      uint32_t b[4];
      ptx::load_matrices(b, keys.tile().row_fragment(first_key + key, step));
#pragma unroll
      for (int r = 0; r < 2; ++r)
        ptx::mma_block_scaled<Q, K>(scores + key / 2 + 4 * r, a, a_scale, b + 2 * r,
                                    keys.scale(Fragment::tile_row(first_key + key, r), step));
    }
  }
}

}  // namespace rapt::cuda::sm120
