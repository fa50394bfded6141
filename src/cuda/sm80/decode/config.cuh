// The sizes of decode's CTAs and tiles.
#pragma once

#include "cuda/collective/shared_tile.cuh"
#include "cuda/ptx/streaming.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/scheduler/decode_job.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMostRows = 16 * kWarps;

// With up to this many rows in a tile, CTAs may form clusters.
inline constexpr int kMostClusterRows = 8;

// ptx::fetch_argument, but its harmless use of the word is no sleep. After one, ptxas keeps the
// descriptor of global memory in vector registers, which adds two instructions to every load.
template <class Argument>
RAPT_DEVICE void fetch_job(const Argument& job) {
  constexpr uint32_t kLastWord = sizeof job / 4 - 1;
  constexpr uint32_t kUnlikelyValue = 0x80000001;
  if (reinterpret_cast<const uint32_t*>(&job)[min(threadIdx.x / 4 * 16, kLastWord)] ==
      kUnlikelyValue)
    asm volatile("pmevent 0;");
}

// The staged main loop has as many stages as fit in 99 KB, which is all that sm_86, sm_89 and
// sm_120 give a CTA. Before them lie Q, if it is in shared memory, and the stage into which 8-bit
// ones are dequantised.
template <class V>
struct StagedConfig {
  static constexpr int kQkDim = V::kQkDim;
  static constexpr int kVDim = V::kVDim;
  static constexpr int kKeys = kQkDim <= 64 ? 128 : kVDim <= 128 ? 64 : 32;
  static constexpr int kWarpKeys = core::greater(kKeys / kWarps, 16);
  using Stage = KeyValueStage<kKeys, kQkDim, kVDim>;
  using LoadedStage = KeyValueStage<kKeys, kQkDim, kVDim, V::kDequantizes ? 1 : 2>;
  // Beside the widest O accumulator the registers have no room for Q, nor for a wide Q in two
  // terms.
  static constexpr bool kSharedQueries =
      (V::kInputPath == InputPath::two_terms ? kQkDim : kVDim) > 128;
  using Queries = SharedTile<kMostRows, kQkDim>;
  static constexpr int kDequantizedAt = kSharedQueries ? Queries::kBytes : 0;
  static constexpr int kStagesAt = kDequantizedAt + (V::kDequantizes ? Stage::kBytes : 0);
  static constexpr int kStages = (96 * 1024 - kStagesAt) / LoadedStage::kBytes;
  static constexpr int kSharedBytes = kStagesAt + kStages * LoadedStage::kBytes;
};

}  // namespace rapt::cuda::decode
