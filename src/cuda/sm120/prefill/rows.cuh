// Where the FP8 bits and the scales of an MXFP8 row are.
#pragma once

#include "core/formats/scales.hpp"
#include "cuda/collective/shared_tile.cuh"
#include "cuda/ptx/block_scaled_mma.cuh"

namespace rapt::cuda::sm120 {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kWarpLoads = 8;  // the keys of a tile that one warp loads

// A row that must not be read has no addresses. It counts as zeros, under scales of 1.
struct StoredRow {
  const char* fp8 = nullptr;
  const uint8_t* scales = nullptr;

  static RAPT_DEVICE StoredRow at(const core::Operand& operand, const core::WorkTile& work,
                                  int64_t outer, int head, int64_t token) {
    return {static_cast<const char*>(operand.data) + operand.offset(outer, head, token),
            static_cast<const uint8_t*>(operand.scales.data) +
                core::scale_offset(operand, work.sequence.index, outer, head, token)};
  }

  static RAPT_DEVICE StoredRow of_query(const Job& job, const core::WorkTile& work, int tile_row) {
    const Row row = find_row(job, work, tile_row);
    if (!row.exists || row.query >= work.sequence.queries) return {};
    return at(job.problem.q, work, work.sequence.index, row.head,
              work.sequence.first_query_row + row.query);
  }

  // Unsigned, since the last tile may reach past 2^31.
  static RAPT_DEVICE StoredRow of_key(const core::Operand& operand, const Job& job,
                                      const core::WorkTile& work, uint32_t key) {
    if (!work.sequence.keys.contains(key)) return {};
    const core::KeyPlace place = core::find_key(job.problem, work.sequence, static_cast<int>(key));
    return at(operand, work, place.outer, work.kv_head, place.token);
  }

  // Scale number `index`, of the row's `count`.
  RAPT_DEVICE uint32_t scale(const core::Operand& operand, int index, int count) const {
    return scales != nullptr && index < count ? scales[index * operand.scales.dim_stride]
                                              : ptx::kUnitScale;
  }
};

}  // namespace rapt::cuda::sm120
