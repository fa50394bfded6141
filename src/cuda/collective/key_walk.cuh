// Iterates over a work tile's key tiles from last to first, and skips those that the mask hides.
#pragma once

#include "cuda/collective/reach.cuh"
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
      : KeyWalk(job, work, work.key_tiles.begin) {}

  RAPT_DEVICE KeyWalk(const Job& job, const core::WorkTile& work, int begin)
      : kinds_(nullptr), begin_(begin) {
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
    return first_below(tile, [&](int mine) { return shows(job, mine); });
  }

  // Where the tile lies among the sequence's keys. Only in a ListWalk is that somewhere else.
  RAPT_DEVICE int key_tile(const Job&, int tile) const { return tile; }

  RAPT_DEVICE TileNeeds needs(const Job& job, core::Range interior, int tile) const {
    return {tile < interior.begin || tile >= interior.end,
            masked() && (kind(job, tile) & MaskSummary::kAlters) != 0};
  }

 protected:
  RAPT_DEVICE bool masked() const { return MayMask && kinds_ != nullptr; }

  RAPT_DEVICE bool shows(const Job& job, int tile) const {
    return (kind(job, tile) & MaskSummary::kShows) != 0;
  }

  template <class IsShown>
  RAPT_DEVICE int first_below(int tile, IsShown is_shown) const {
    for (; tile > begin_; tile -= 32) {
      const int mine = tile - 1 - lane_id();
      const uint32_t shown = __ballot_sync(kWholeWarp, holds(mine) && is_shown(mine));
      if (shown != 0) return tile - __ffs(static_cast<int>(shown));
    }
    return begin_ - 1;
  }

 private:
  RAPT_DEVICE uint8_t kind(const Job& job, int tile) const {
    return kinds_[tile * job.summary.key_tile_stride];
  }

  const uint8_t* kinds_;
  int begin_;
};

// The same for a kernel that serves key lists, along which the walk's tiles then count. Where the
// lists name whole key tiles, it skips the entries that name nothing in reach. `needs` takes a
// key_tile().
template <int Keys, bool MayMask>
class ListWalk : public KeyWalk<MayMask> {
 public:
  RAPT_DEVICE ListWalk(const Job& job, const core::WorkTile& work, const Reach& reach)
      : KeyWalk<MayMask>(job, work, reach.key_tiles.begin), reach_(reach) {}

  RAPT_DEVICE int below(const Job& job, int tile) const {
    if (!job.lists_tiles && !this->masked()) return tile - 1;
    hint::memory_fence();  // or the reach would stay in registers
    return this->first_below(tile, [&](int mine) {
      const int found = key_tile(job, mine);
      return found >= 0 && (!this->masked() || this->shows(job, found));
    });
  }

  RAPT_DEVICE int key_tile(const Job& job, int tile) const {
    if (!job.lists_tiles) return tile;
    const core::Range in_reach{reach_.by_any.begin / Keys * Keys, reach_.by_any.end};
    const int32_t first = core::listed_key(job.problem.lists, reach_.list, tile * Keys, in_reach);
    return first == core::kNoKey ? first : first / Keys;
  }

 private:
  const Reach& reach_;
};

}  // namespace rapt::cuda
