// The quick walk over a tile whose rows are 8-bit, aligned and whole pieces long.
#pragma once

#include "cuda/collective/block_scales.cuh"
#include "cuda/repack/pieces.cuh"
#include "cuda/repack/tiles.cuh"

namespace rapt::cuda::repack {

// Some neighbouring values of a row, and their E8M0 scales.
template <int Count, bool AlongTokens>
struct Bytes {
  Piece<Count> values;
  Piece<AlongTokens ? Count : 4> scales;

  // The scales of values 2 * pair and the next, in 16 bits each.
  RAPT_DEVICE uint32_t scales_of(int pair) const {
    if constexpr (!AlongTokens) return scales.words[0] * 0x10001;
    return __byte_perm(scales.words[pair / 2], 0, pair % 2 == 0 ? 0x4140 : 0x4342);
  }
};

// A warp has registers for only part of its tile, so the rest waits for it in the L2.
RAPT_DEVICE void prefetch_byte_rows(const Move& move, const Tile& tile) {
  constexpr int kLineBytes = 128;
  const char* row = own_row(move, tile);
#pragma unroll 1
  for (int byte = 0; byte < move.dim; byte += kLineBytes) ptx::prefetch_to_l2(row + byte);
}

// Each piece of the copy is convert(Bytes), of Count values. A row has `pieces` of those, and any
// past the caller's row are zeros.
template <int Count, bool AlongTokens, class Convert>
RAPT_DEVICE void convert_byte_rows(const Move& move, const Tile& tile, SmallDivisor pieces,
                                   Convert convert) {
  constexpr int kInFlight = 4;
  const auto row = reinterpret_cast<uintptr_t>(own_row(move, tile));
  const auto scale_row = reinterpret_cast<uintptr_t>(scale_bytes(move.own) + tile.scale_row);
  const uint32_t count = tile.rows * pieces.value;
  const uint32_t last_piece = static_cast<uint32_t>(move.dim) / Count - 1;
#pragma unroll 1
  for (uint32_t first = lane_id(); first < count + lane_id(); first += 32 * kInFlight) {
    Bytes<Count, AlongTokens> loaded[kInFlight];
    bool pads[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = min(first + 32 * i, count - 1);
      const uint32_t token = pieces.quotient(index);
      const uint32_t piece = min(index - token * pieces.value, last_piece);
      pads[i] = index - token * pieces.value > last_piece;
      const uintptr_t values = __shfl_sync(kWholeWarp, row, token);
      const uintptr_t scales = __shfl_sync(kWholeWarp, scale_row, token);
      loaded[i].values = as_global<Piece<Count>>(values)[piece];
      if constexpr (AlongTokens) {
#pragma unroll
        for (int n = 0; n < Count / 8; ++n)  // their rows start on 8 bytes
          reinterpret_cast<uint2*>(loaded[i].scales.words)[n] =
              as_global<uint2>(scales)[piece * (Count / 8) + n];
      } else {
        const uint32_t block = piece * Count / core::kScaleBlock;
        loaded[i].scales.words[0] =
            core::is_quantized(move.own)
                ? as_global<uint8_t>(scales)[block * move.own.scales.dim_stride]
                : ptx::kUnitScale;
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint4 converted = convert(loaded[i]);
      if (first + 32 * i < count)
        as_global<uint4>(tile.copy)[first + 32 * i] = pads[i] ? uint4{} : converted;
    }
  }
}

}  // namespace rapt::cuda::repack
