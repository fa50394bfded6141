// MXFP8 scores on a chip with no block-scaled matmul. A tile's blocks are shifted down to its
// largest scale, which costs the small ones some low bits. Where those could show in a score, the
// tile is left as it is, and its scores are worked out block by block.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/block_scales.cuh"
#include "cuda/tile/softmax.cuh"

namespace rapt::cuda::sm90 {

// From levelled dot products into exp2, or 0 if levelling would be too coarse. A shifted code is
// off by at most 2^-10 and meets codes of at most 448, so under the limit a weight is off by about
// 1% at the very worst. Normal inputs are 2^7 inside it.
RAPT_DEVICE float levelled_scale(const Job& job, uint32_t top_of_queries, uint32_t top_of_keys) {
  constexpr float kLimit = 0x1p-8F;
  constexpr float kNegligible = 0x1p-60F;
  const int field = core::clamp(static_cast<int>(top_of_queries + top_of_keys) - 127, 1, 254);
  const float scale = job.scale_log2 * core::float_of(field << 23);
  const bool has_nan = core::greater(top_of_queries, top_of_keys) == 255;
  return has_nan || scale > kLimit ? 0 : fmaxf(scale, kNegligible);
}

// The thread's blocks, in place.
template <class Tile, class Scales>
RAPT_DEVICE void level(Tile tile, const Scales& scales, uint32_t top) {
  const auto chunk = [tile, row = Scales::row(), first = 2 * Scales::first_block()](int n) {
    return tile.chunk(row, first + n);
  };
  uint4 next[2] = {ptx::load_shared(chunk(0)), ptx::load_shared(chunk(1))};
#pragma unroll
  for (int block = 0; block < Scales::kBlocks; ++block) {
    const float down = core::float_of(core::greater<int>(127 + scales[block] - top, 0) << 23);
    const uint32_t factor = ptx::pack<core::Element::f16>(down, down);
    const auto shift = [factor](uint32_t codes) {
      const auto pair = [&](int which) {
        return ptx::multiply_pairs<core::Element::f16>(
            ptx::codes_to_f16<core::Element::e4m3>(codes, which), factor);
      };
      return ptx::f16_to_e4m3(pair(0), pair(1));
    };
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const uint4 codes = next[n];
      if (block + 1 < Scales::kBlocks) next[n] = ptx::load_shared(chunk(2 * block + 2 + n));
      ptx::store_shared(chunk(2 * block + n),
                        {shift(codes.x), shift(codes.y), shift(codes.z), shift(codes.w)});
    }
  }
}

// A warp's dot products with a tile that was not levelled. Q comes from device memory, since its
// tile has lost bits that may count here.
template <int N, class Tile>
RAPT_DEVICE void multiply_block_by_block(float (&scores)[N], const Job& job, const core::Work& work,
                                         int first_row, Tile keys,
                                         const uint8_t (*key_scales)[Tile::kRows]) {
  const core::Operand& q = job.problem.q;
  clear(scores);
#pragma unroll 1
  for (int block = 0; 32 * block < job.problem.qk_dim; ++block) {
    uint32_t a[4];
    float row_scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = scoring_row(job, work, lane_row(unhoisted(first_row), half));
      const auto* codes = reinterpret_cast<const uint32_t*>(row_address<1>(
          q, core::query_offset(q, work.sequence, row.head, row.query) + 32 * block));
      a[half] = codes[lane_id() % 4];
      a[2 + half] = 32 * block + 16 < job.problem.qk_dim ? codes[4 + lane_id() % 4] : 0;
      row_scales[half] = core::widen_e8m0(static_cast<const uint8_t*>(
          q.scales.data)[core::query_offset(q.scales, work.sequence, row.head, row.query) +
                         block * q.scales.dim_stride]);
    }
#pragma unroll
    for (int key = 0; key < Tile::kRows; key += 16) {
      uint32_t b[4];
      ptx::load_matrices(b, keys.row_fragment(key, block));
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        float dots[4] = {};
        ptx::mma<core::Element::e4m3>(dots, a, b + 2 * eight);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint8_t byte = key_scales[block][key + 8 * eight + first_column() + i % 2];
          scores[key / 2 + 4 * eight + i] +=
              dots[i] * ptx::multiply_subnormals(row_scales[i / 2], core::widen_e8m0(byte));
        }
      }
    }
  }
}

}  // namespace rapt::cuda::sm90
