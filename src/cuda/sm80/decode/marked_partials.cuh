// The one-range kernel's partials, which reach the last CTA of their tile with no fence on the way.
// Each CTA marks its slots as unwritten while it waits for its first keys. It counts itself off
// before it writes them, and the CTA that is counted last reads until no mark is left. All those
// that it waits for are running by then, so it cannot wait for ever.
#pragma once

#include "cuda/sm80/decode/merge.cuh"

namespace rapt::cuda::decode {

// A NaN that no arithmetic gives.
inline constexpr uint32_t kUnwritten = ~0U;

// By the warp that later counts the CTA off.
RAPT_DEVICE void mark_unwritten(const TilePartials& partials, uint32_t split, uint32_t rows) {
  const float mark = __uint_as_float(kUnwritten);
#pragma unroll 1
  for (uint32_t at = lane_id(); at < rows * partials.vecs; at += 32)
    partials.vec(split, 0, 0)[at] = {mark, mark, mark, mark};
  if (lane_id() < rows) *partials.state(split, lane_id()) = {mark, mark};
  __syncwarp();
  ptx::fence_gpu();
}

template <int Vecs>
RAPT_DEVICE void store_over_marks(const TilePartials& partials, uint32_t split, uint32_t row,
                                  uint32_t vec, const Partial<float, Vecs>& own) {
  if (vec == 0)
    ptx::store_relaxed(partials.state(split, row), {own.state.row_max, own.state.row_sum});
#pragma unroll
  for (int n = 0; n < Vecs; ++n)
    if (n == 0 || vec + n * kVecStride < partials.vecs)
      ptx::store_relaxed(partials.vec(split, row, vec) + n * kVecStride,
                         reinterpret_cast<const float4*>(own.values)[n]);
}

// The whole warp calls this.
template <uint32_t AtOnce, int Vecs>
RAPT_DEVICE Partial<float, Vecs> merge_once_written(const TilePartials& partials, uint32_t row,
                                                    uint32_t vec) {
  for (;;) {
    uint32_t largest = 0;
    const auto total = partials.merge<AtOnce, Vecs>(row, vec, [&](float a, float b) {
      largest = __vimax3_u32(largest, __float_as_uint(a), __float_as_uint(b));
    });
    if (!__any_sync(kWholeWarp, largest == kUnwritten)) [[likely]]
      return total;
  }
}

}  // namespace rapt::cuda::decode
