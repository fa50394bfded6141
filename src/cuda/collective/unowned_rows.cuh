// Filling the packed rows of no sequence inside a launch that a call needs anyway.
#pragma once

#include "core/unowned_rows.hpp"
#include "cuda/runtime/alignment.hpp"
#include "cuda/scheduler/batch_scan.cuh"

namespace rapt::cuda {

// A warp's core::fill_row, with wide stores where the rows allow them.
RAPT_DEVICE void fill_row(const core::Problem& problem, int64_t row) {
  const core::View& out = problem.out;
  const int64_t bytes = core::bytes_of(out.element);
  const bool wide =
      problem.fills_out && has_aligned_rows(out, 16) && problem.v_dim * bytes % 16 == 0;
  if (wide) {
    constexpr int kLanesInHead = 8;
#pragma unroll 1
    for (int head = lane_id() / kLanesInHead; head < problem.q_heads; head += 32 / kLanesInHead) {
      auto* to =
          reinterpret_cast<uint4*>(static_cast<char*>(out.data) + bytes * out.offset(0, head, row));
#pragma unroll 1
      for (int i = lane_id() % kLanesInHead; 16 * i < problem.v_dim * bytes; i += kLanesInHead)
        to[i] = {};
    }
  } else {
    core::fill_out_row(problem, row, lane_id(), 32);
  }
  core::fill_lse_row(problem, row, lane_id(), 32);
}

// Each of `warps` whole warps is given the same gaps, and writes one row in every `warps` of them.
RAPT_DEVICE void fill_gap_of_each_lane(const core::Problem& problem, core::RowGap gap,
                                       uint32_t warp, uint32_t warps) {
#pragma unroll 1
  for (uint32_t lanes = __ballot_sync(kWholeWarp, gap.begin < gap.end); lanes != 0;
       lanes &= lanes - 1) {
    const int lane = __ffs(static_cast<int>(lanes)) - 1;
    const int64_t begin = __shfl_sync(kWholeWarp, gap.begin, lane);
    const int64_t end = __shfl_sync(kWholeWarp, gap.end, lane);
    // Short gaps of different sequences fall to different warps.
    const uint32_t skipped = (warp + warps - static_cast<uint32_t>(begin) % warps) % warps;
#pragma unroll 1
    for (int64_t row = begin + skipped; row < end; row += warps) fill_row(problem, row);
  }
}

// Each of `ctas` whole CTAs finds all the gaps, and writes one row in every `ctas` of them.
template <int Threads>
RAPT_DEVICE void fill_unowned_rows(const core::Problem& problem, uint32_t cta, uint32_t ctas) {
  const core::Range mine = sequences_of_thread<Threads>(problem.batch);
  core::TokensBefore before = tokens_before<Threads>(problem, mine);
  core::RowGap gap = threadIdx.x == 0 ? core::leading_gap(problem) : core::RowGap{};
#pragma unroll 1
  for (int index = mine.begin;; ++index) {
    fill_gap_of_each_lane(problem, gap, cta, ctas);
    if (!__any_sync(kWholeWarp, index < mine.end)) break;
    gap = {};
    if (index >= mine.end) continue;
    gap = core::gap_after(problem, index, before);
    before = core::step_past(problem, index, before);
  }
  __syncthreads();  // the scan's shared memory may be used again
}

}  // namespace rapt::cuda
