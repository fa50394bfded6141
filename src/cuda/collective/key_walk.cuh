// Iterates over a work tile's key tiles from last to first, and skips those that the mask hides.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda {

// What a key tile needs beyond its matmuls.
struct TileNeeds {
  bool edge = false;  // some row does not see all of its keys
  bool mask = false;
};

// The key tiles that every live row sees whole. The others are edge tiles.
template <int Keys>
RAPT_DEVICE core::Range interior_tiles(const Job& job, const core::WorkTile& work) {
  return tiling_with<Keys>(job).tiles_within(work.sequence.seen_by_all(live_queries(work)));
}

// Whole warps call these. Without MayMask, the mask costs no instruction.
template <bool MayMask>
class KeyWalk {
 public:
  RAPT_DEVICE KeyWalk(const Job& job, const core::WorkTile& work)
      : kinds_(nullptr), begin_(work.key_tiles.begin) {
    const MaskSummary& summary = job.summary;
    if (MayMask && summary.kinds != nullptr)
      kinds_ = summary.kinds + work.sequence.index * summary.sequence_stride +
               work.first_head / job.tiling.heads * summary.head_group_stride +
               work.queries.begin / job.tiling.tokens * summary.query_tile_stride;
  }

  RAPT_DEVICE bool holds(int tile) const { return tile >= begin_; }

  // The nearest shown tile below `tile`, or one that the walk does not hold.
  RAPT_DEVICE int below(const Job& job, int tile) const {
    if (!masked()) return tile - 1;
    for (; tile > begin_; tile -= 32) {
      const int mine = tile - 1 - lane_id();
      const uint32_t shown =
          __ballot_sync(kWholeWarp, holds(mine) && (kind(job, mine) & MaskSummary::kShows) != 0);
      if (shown != 0) return tile - __ffs(static_cast<int>(shown));
    }
    return begin_ - 1;
  }

  RAPT_DEVICE TileNeeds needs(const Job& job, core::Range interior, int tile) const {
    return {tile < interior.begin || tile >= interior.end,
            masked() && (kind(job, tile) & MaskSummary::kAlters) != 0};
  }

 private:
  RAPT_DEVICE bool masked() const { return MayMask && kinds_ != nullptr; }

  RAPT_DEVICE uint8_t kind(const Job& job, int tile) const {
    return kinds_[tile * job.summary.key_tile_stride];
  }

  const uint8_t* kinds_;
  int begin_;
};

}  // namespace rapt::cuda
