// MXFP8 scores on a chip with no block-scaled matmul. A tile of Q is shifted down to its largest
// scale, and a work's K to one a little above its first tile's. If any key lies above that, a
// second launch does the whole call again with widened, exact inputs.
#pragma once

#include "cuda/collective/block_scales.cuh"
#include "cuda/ptx/convert.cuh"

namespace rapt::cuda::sm90 {

struct KeyLevel {
  int byte;     // the scale that K is shifted to; negative if none is fine enough
  float scale;  // from levelled dot products into exp2
};

// A shifted code is off by at most 2^-10 and meets codes of at most 448, so at the highest level a
// product moves a score by at most 2^-9. Far below that level a lower one gains nothing.
RAPT_DEVICE KeyLevel key_level(const Job& job, int top_of_queries, int top_of_first_keys) {
  constexpr int kRoomForLaterKeys = 6;
  const int exponent_of_scale = static_cast<int>(core::bits_of(job.scale_log2) >> 23) - 126;
  const int highest = min(254 - 8 - exponent_of_scale - top_of_queries, 254);
  const int byte = core::clamp(top_of_first_keys + kRoomForLaterKeys, highest - 8, highest);
  return {top_of_queries == 255 ? -1 : byte,
          job.scale_log2 * core::float_of((top_of_queries + byte - 127) << 23)};
}

// Shifts each of the thread's blocks down by its byte of `shifts`, in place.
template <class Scales, class Tile>
RAPT_DEVICE void level(Tile tile, typename Scales::Packed shifts) {
  const auto chunk = [tile, row = Scales::row(), first = 2 * Scales::first_block()](int n) {
    return tile.template chunk_in_run<2 * Scales::kBlocks>(row, first, n);
  };
  uint4 next[2] = {ptx::load_shared(chunk(0)), ptx::load_shared(chunk(1))};
#pragma unroll
  for (int block = 0; block < Scales::kBlocks; ++block) {
    const float down =
        core::float_of(max(127 - static_cast<uint8_t>(shifts >> 8 * block), 0) << 23);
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

template <class Packed>
RAPT_DEVICE Packed in_each_byte(uint32_t byte) {
  return ~Packed{0} / 255 * byte;
}

}  // namespace rapt::cuda::sm90
