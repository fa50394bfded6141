// The tile sizes of each variant of the mma.sync prefill.
#pragma once

#include "cuda/collective/shared_tile.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;

// Q and two stages fit in 99 KB, which is all that sm_86, sm_89 and sm_120 give a CTA. 8-bit inputs
// land in the second stage, and are dequantised into the first.
template <class V>
struct Config {
  static constexpr int kVDim = V::kVDim;
  // Two MMA tiles of 16 rows for each warp halve the reads of K and V, where the registers allow.
  static constexpr int kMTiles = kVDim > 128 || (V::kHasModifiers && kVDim > 64) ? 1 : 2;
  static constexpr int kRows = kWarps * 16 * kMTiles;
  static constexpr int kKeys = (V::kDequantizes ? kVDim : V::kQkDim) > 128 ? 32 : 64;
  using Queries = SharedTile<kRows, V::kQkDim>;
  using Stage = KeyValueStage<kKeys, V::kQkDim, kVDim>;
  using LoadedStage = KeyValueStage<kKeys, V::kQkDim, kVDim, V::kDequantizes ? 1 : 2>;
  static constexpr int kSharedBytes = Queries::kBytes + Stage::kBytes + LoadedStage::kBytes;
  static_assert(kSharedBytes <= 97 * 1024);
};

}  // namespace rapt::cuda::sm80
