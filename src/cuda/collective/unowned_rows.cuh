// Filling the packed rows of no sequence inside a launch that a call needs anyway.
#pragma once

#include "core/unowned_rows.hpp"
#include "cuda/scheduler/batch_scan.cuh"

namespace rapt::cuda {

// Each of `ctas` whole CTAs finds all the gaps, and writes one row in every `ctas` of them.
template <int Threads>
RAPT_DEVICE void fill_unowned_rows(const core::Problem& problem, uint32_t cta, uint32_t ctas) {
  const core::Range mine = sequences_of_thread<Threads>(problem.batch);
  core::TokensBefore before = tokens_before<Threads>(problem, mine);
  core::RowGap gap = threadIdx.x == 0 ? core::leading_gap(problem) : core::RowGap{};
#pragma unroll 1
  for (int index = mine.begin;; ++index) {
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kWholeWarp, gap.begin < gap.end); lanes != 0;
         lanes &= lanes - 1) {
      const int lane = __ffs(static_cast<int>(lanes)) - 1;
      const int64_t begin = __shfl_sync(kWholeWarp, gap.begin, lane);
      const int64_t end = __shfl_sync(kWholeWarp, gap.end, lane);
      // Short gaps of different sequences fall to different CTAs.
      const uint32_t skipped = (cta + ctas - static_cast<uint32_t>(begin) % ctas) % ctas;
#pragma unroll 1
      for (int64_t row = begin + skipped; row < end; row += ctas)
        core::fill_row(problem, row, lane_id(), 32);
    }
    if (!__any_sync(kWholeWarp, index < mine.end)) break;
    gap = {};
    if (index >= mine.end) continue;
    gap = core::gap_after(problem, index, before);
    before = core::step_past(problem, index, before);
  }
  __syncthreads();  // the scan's shared memory may be used again
}

}  // namespace rapt::cuda
