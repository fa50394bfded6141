// Fixed split-KV inside the attention launch. It needs key_lengths_only: thread i holds the key
// length of sequence i, as `own_keys`. The whole CTA calls both functions.
#pragma once

#include "cuda/scheduler/decode_job.cuh"

namespace rapt::cuda {

template <int Threads, int Keys>
struct FixedSplitScheduler {
  // Every CTA gets the same answer. Where the lengths are equal, the host has already decided.
  static RAPT_DEVICE bool suits(const DecodeJob& decode, int32_t own_keys) {
    static_assert(Threads == 4 * 32, "a uint4 holds a value from each warp");
    const core::Problem& problem = decode.job.problem;
    if (!problem.keys.lens || problem.batch == 1) return true;
    __shared__ uint4 longest, sums;
    const uint32_t blocks =
        threadIdx.x < problem.batch ? (uint32_t(own_keys) + Keys - 1) / Keys : 0;
    (&longest.x)[threadIdx.x / 32] = __reduce_max_sync(kWholeWarp, blocks);
    (&sums.x)[threadIdx.x / 32] = __reduce_add_sync(kWholeWarp, blocks);
    __syncthreads();
    return decode.fixed_split.suits(decode.groups,
                                    max(max(longest.x, longest.y), max(longest.z, longest.w)),
                                    sums.x + sums.y + sums.z + sums.w);
  }

  // Puts the CTA's only range, if it has one, in its WorkRange.
  static RAPT_DEVICE bool find(const DecodeJob& decode, int32_t own_keys) {
    const FixedSplitPlace place(decode.fixed_split, decode.groups, blockIdx.x);
    bool found = false;
    if (threadIdx.x == place.sequence()) {
      const core::Problem& problem = decode.job.problem;
      found = place.find_range(
          problem, tiling_with<Keys>(decode.job), decode.fixed_split, decode.groups,
          core::find_sequence(core::with_key_length(problem, own_keys), place.sequence(), {}),
          in_shared_memory<WorkRange>());
    }
    return __syncthreads_or(found);
  }
};

}  // namespace rapt::cuda
