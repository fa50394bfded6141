// The tile sizes and shared memory of each variant of the block-scaled prefill.
#pragma once

#include "cuda/sm120/prefill/values.cuh"

namespace rapt::cuda::sm120 {

inline constexpr int kRows = 16 * kWarps;
inline constexpr auto kMaskElement = core::Element::bf16;  // the type of a 16-bit mask

// The variant with score modifiers also takes either FP8 type, and any blocks of V.
template <int QkDim, int VDim, bool HasModifiers>
struct Config {
  static constexpr bool kHasModifiers = HasModifiers;
  static constexpr int kKeys = VDim > 128 ? 32 : 64;
  static constexpr int kWarpKeys = HasModifiers ? 32 : kKeys;
  using Values =
      std::conditional_t<HasModifiers, DequantizedValues<kKeys, VDim>, ScaledValues<kKeys, VDim>>;

  struct Stage {
    using Keys = BlockedRows<kKeys, QkDim>;
    struct Fetched {
      typename Keys::Fetched keys;
      typename Values::Stage::Fetched values;
    };

    Keys keys;
    typename Values::Stage values;

    RAPT_DEVICE Fetched fetch(const Job& job, const core::WorkTile& work, int tile, int first_row) {
      const uint32_t first_key = static_cast<uint32_t>(tile) * kKeys;
      const StoredRow key = StoredRow::of_key(job.problem.k, job, work,
                                              first_key + first_row + lane_id() % kWarpLoads);
      return {keys.fetch(first_row, key, job.problem.k, job.problem.qk_dim),
              values.fetch(job, work, first_key, first_row)};
    }

    RAPT_DEVICE void place(int first_row, const Fetched& fetched) {
      keys.place(first_row, fetched.keys);
      values.place(fetched.values);
    }
  };

  struct SharedStorage {
    BlockedRows<kRows, QkDim> queries;
    Stage stages[2];
  };
  static_assert(sizeof(SharedStorage) <= 98 * 1024, "SM120 gives a CTA 99 KB");
};

}  // namespace rapt::cuda::sm120
