// Sharing out the CTA groups of the one-range schedule, with a lane for each sequence.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "cuda/scheduler/fixed_split.hpp"

namespace rapt::cuda {

// Each lane gets its `least` groups, and a part of the `spare` ones in proportion to its `weight`.
struct GroupShare {
  uint32_t lane;    // that has `group`, or 32 if none has
  uint32_t place;   // of `group` among that lane's
  uint32_t groups;  // of that lane

  RAPT_DEVICE GroupShare(uint32_t group, uint32_t least, uint32_t spare, uint32_t weight) {
    const uint32_t end = sum_up_to_lane(least) + share_of(spare, sum_up_to_lane(weight),
                                                          __reduce_add_sync(kWholeWarp, weight));
    const uint32_t first = __reduce_max_sync(kWholeWarp, end <= group ? end : 0);
    lane = __popc(__ballot_sync(kWholeWarp, end <= group));
    place = group - first;
    groups = __shfl_sync(kWholeWarp, end, lane) - first;
  }

 private:
  static RAPT_DEVICE uint32_t sum_up_to_lane(uint32_t own) {
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kWholeWarp, own, distance);
      own += lane_id() >= distance ? earlier : 0;
    }
    return own;
  }
};

}  // namespace rapt::cuda
