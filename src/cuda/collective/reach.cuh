// What a work tile's queries see once their key ranges count, and where their key list is.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/warp.cuh"

namespace rapt::cuda {

struct Reach {
  core::Range by_any;     // from the first to the last key that some live query sees
  core::Range by_all;     // the keys that all of them see
  core::Range key_tiles;  // those of the work tile that are still worth walking
  int64_t list = 0;

  // The key in a row of a key tile, or core::kNoKey if there is none to read. A tile that is not
  // scattered has those of its keys that lie in `readable`.
  RAPT_DEVICE int32_t key_in(const Job& job, int tile, int row, core::Range readable) const {
    const uint32_t position = uint32_t(tile) * job.tiling.keys + row;
    if (job.scattered) return core::listed_key(job.problem.lists, list, position, by_any);
    return readable.contains(position) ? static_cast<int32_t>(position) : core::kNoKey;
  }

  // Whether such a key makes its tile an edge tile. Gaps in a scattered tile do not.
  RAPT_DEVICE bool is_edge(const Job& job, int32_t key) const {
    return !by_all.contains(key) && (key != core::kNoKey || !job.scattered);
  }
};

// Whole warps call this.
RAPT_DEVICE Reach find_reach(const Job& job, const core::WorkTile& work) {
  const core::Problem& problem = job.problem;
  const core::Range live = live_queries(work);
  Reach reach{work.sequence.seen_by_any(live), work.sequence.seen_by_all(live), work.key_tiles};
  if (problem.ranges) {
    core::Range any{core::kMaxTokens, 0};
    core::Range all = reach.by_all;
#pragma unroll 1
    for (int offset = lane_id(); offset < live.size(); offset += 32) {
      const core::Range seen = core::seen_by(problem, work.sequence, live.begin + offset);
      all = core::intersect(all, seen);
      if (!seen.empty()) any = {min(any.begin, seen.begin), max(any.end, seen.end)};
    }
    reach.by_any = {__reduce_min_sync(kWholeWarp, any.begin),
                    __reduce_max_sync(kWholeWarp, any.end)};
    reach.by_all = {__reduce_max_sync(kWholeWarp, all.begin),
                    __reduce_min_sync(kWholeWarp, all.end)};
    reach.key_tiles = core::intersect(reach.key_tiles, job.tiling.tiles_walked(reach.by_any));
  }
  if (problem.lists)
    reach.list = core::list_offset(problem.lists, work.sequence, work.kv_head, live.begin);
  return reach;
}

// The same in shared memory, by a whole CTA that has one work tile at a time.
RAPT_DEVICE const Reach& share_reach(const Job& job, const core::WorkTile& work) {
  if (threadIdx.x < 32) {
    const Reach reach = find_reach(job, work);
    if (threadIdx.x == 0) in_shared_memory<Reach>() = reach;
  }
  __syncthreads();
  return in_shared_memory<Reach>();
}

}  // namespace rapt::cuda
