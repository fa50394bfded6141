// The FP8 guard. Hopper's FP8 matmul keeps only 13 fraction bits in its sums, so a score's error
// grows with the partial sums, even where they cancel or are the same for the whole row. |q| |k|
// bounds those sums. A pass before the launch finds each KV head's largest key norm, and a spare
// producer warp checks each work tile's queries against it. If any fails, a second launch does the
// call again with 16-bit matmuls.
#pragma once

#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/row_norm.cuh"
#include "cuda/sm90/prefill/shared_storage.cuh"

namespace rapt::cuda::sm90 {

// The most that scale |q| |k| may be. Normally distributed inputs reach about 20.
inline constexpr float kMostScoreBound = 64;

template <KernelTraits Traits>
RAPT_DEVICE bool is_too_large_for_fp8(const Arguments& arguments, const core::WorkTile& work) {
  const Job& job = arguments.job;
  const core::Operand& q = job.problem.q;
  uint32_t longest_key = 0;
#pragma unroll 1
  for (int slice = lane_id(); slice < arguments.key_norms.slices; slice += 32)
    longest_key = max(
        longest_key, arguments.key_norms.of(job.problem, work.sequence.index, work.kv_head)[slice]);
  const float scale = job.scale * head_scale(job.problem.k, work, work.kv_head);
  const float of_keys = __uint_as_float(__reduce_max_sync(kWholeWarp, longest_key)) * scale * scale;

  bool too_large = false;
#pragma unroll 1
  for (int tile_row = lane_id(); tile_row < Traits.rows(); tile_row += 32) {
    const Row row = find_row(job, work, tile_row);
    if (!row.exists || row.query >= work.sequence.queries) continue;
    const uint8_t* scales = nullptr;
    float factor = of_keys;
    if constexpr (Traits.path == InputPath::requantized_qk) {
      scales = scale_bytes(q) + core::query_offset(q.scales, work.sequence, row.head, row.query);
    } else {
      const float own = head_scale(q, work, row.head);
      factor *= own * own;
    }
    constexpr int kBlocksInFlight = Traits.path == InputPath::requantized_qk ? 1 : 2;
    const float square = squared_norm<kBlocksInFlight>(
        row_address<1>(q, core::query_offset(q, work.sequence, row.head, row.query)),
        job.problem.qk_dim, scales, q.scales.dim_stride);
    too_large |= !(square * factor <= kMostScoreBound * kMostScoreBound);
  }
  return __any_sync(kWholeWarp, too_large);
}

template <KernelTraits Traits>
RAPT_DEVICE void guard_narrow_sums(const Arguments& arguments, SharedStorage<Traits>& shared) {
  if (lane_id() == 0) arguments.failure_flags[blockIdx.x] = 0;
  shared.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
    if (attends && is_too_large_for_fp8<Traits>(arguments, work) && lane_id() == 0)
      arguments.failure_flags[blockIdx.x] = 1;
    __syncwarp();
  });
}

}  // namespace rapt::cuda::sm90
