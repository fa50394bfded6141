// Requantising, for an MXFP8 QK on a chip with no block-scaled matmul. The blocks of a tile of Q
// are shifted down to their largest scale. All of a work tile's K is shifted to a scale a little
// above the largest in its first key tile. If any block lies above that, a second launch does the
// whole call again with dequantised, exact inputs. Scales here are E8M0 bytes.
#pragma once

#include "cuda/collective/block_scales.cuh"
#include "cuda/ptx/convert.cuh"

namespace rapt::cuda::sm90 {

struct KeyScale {
  int byte;     // the scale that K is shifted to; negative if none is fine enough
  float scale;  // from requantised dot products into exp2
};

// A shifted e4m3 value is off by at most 2^-10, and meets values of at most 448. So while the
// softmax's scale times both block scales is at most 2^-8, a product moves a score by at most 2^-9.
// Far below that limit, a lower scale gains nothing.
RAPT_DEVICE KeyScale key_scale_for(const Job& job, int query_scale, int first_key_scale) {
  constexpr int kBias = ptx::kUnitScale;
  constexpr int kNan = 255;
  constexpr int kMostProductExponent = -8;
  constexpr int kUsefulRange = 8;
  constexpr int kRoomForLaterKeys = 6;
  // job.scale_log2 is below 2^this.
  const int exponent_of_scale = static_cast<int>(core::bits_of(job.scale_log2) >> 23) - (kBias - 1);
  const int highest =
      min(2 * kBias + kMostProductExponent - exponent_of_scale - query_scale, kNan - 1);
  const int byte =
      core::clamp(first_key_scale + kRoomForLaterKeys, highest - kUsefulRange, highest);
  return {query_scale == kNan ? -1 : byte,
          job.scale_log2 * core::float_of((query_scale + byte - kBias) << 23)};
}

// Shifts each of the thread's blocks down by its byte of `shifts`, in place.
template <class Scales, class Tile>
RAPT_DEVICE void requantize(Tile tile, typename Scales::Packed shifts) {
  const auto chunk = [tile, row = Scales::row(), first = 2 * Scales::first_block()](int n) {
    return tile.template chunk_in_run<2 * Scales::kBlocks>(row, first, n);
  };
  uint4 next[2] = {ptx::load_shared(chunk(0)), ptx::load_shared(chunk(1))};
#pragma unroll
  for (int block = 0; block < Scales::kBlocks; ++block) {
    const float down = core::float_of(
        max(int{ptx::kUnitScale} - static_cast<uint8_t>(shifts >> 8 * block), 0) << 23);
    const uint32_t factor = ptx::pack<core::Element::f16>(down, down);
    const auto shift = [factor](uint32_t fp8) {
      const auto pair = [&](int which) {
        return ptx::multiply_pairs<core::Element::f16>(
            ptx::fp8_to_f16<core::Element::e4m3>(fp8, which), factor);
      };
      return ptx::f16_to_e4m3(pair(0), pair(1));
    };
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const uint4 fp8 = next[n];
      if (block + 1 < Scales::kBlocks) next[n] = ptx::load_shared(chunk(2 * block + 2 + n));
      ptx::store_shared(chunk(2 * block + n),
                        {shift(fp8.x), shift(fp8.y), shift(fp8.z), shift(fp8.w)});
    }
  }
}

template <class Packed>
RAPT_DEVICE Packed in_each_byte(uint32_t byte) {
  return ~Packed{0} / 255 * byte;
}

}  // namespace rapt::cuda::sm90
