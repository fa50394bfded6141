// Prefill on mma.sync. See docs/kernels/sm80_prefill.md.
#pragma once

#include "cuda/tile/output.cuh"
#include "cuda/tile/shared_work.cuh"
#include "cuda/tile/warp_attention.cuh"

namespace rapt::cuda::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;

// Q and two stages in under 99 KB, which is all that sm_86, sm_89 and sm_120 give a block.
template <int QkDim, int VDim, bool General>
struct Shape {
  static constexpr int kVDim = VDim;
  // Two row blocks a warp halve the reads of K and V, where the registers allow.
  static constexpr int kBlocks = VDim > 128 || (General && VDim > 64) ? 1 : 2;
  static constexpr int kRows = kWarps * 16 * kBlocks;
  static constexpr int kKeys = QkDim > 128 ? 32 : 64;
  using Queries = SharedTile<kRows, QkDim>;
  using Stage = KeyValueStage<kKeys, QkDim, VDim>;
  static constexpr int kSharedBytes = Queries::kBytes + 2 * Stage::kBytes;
  static_assert(kSharedBytes <= 98 * 1024);
};

template <core::Element E, bool General, class Shape>
RAPT_DEVICE void attend(const Job& job, const core::Work& work, uint32_t memory) {
  using Stage = typename Shape::Stage;
  constexpr int kWarpRows = 16 * Shape::kBlocks;
  constexpr int kWarpKeys = Shape::kBlocks * Shape::kVDim > 128 ? 32 : Shape::kKeys;
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32));
  const int first_row = warp * kWarpRows;
  const typename Shape::Queries queries{memory};
  const uint32_t stages = memory + Shape::Queries::kBytes;
  const KeyWalk<General> walk(job, work);
  const core::Range clear = clear_tiles<Shape::kKeys>(job, work);
  const auto load = [&](int stage, int tile) {
    StageLoader<Stage, kWarps>(job, work, unhoisted(warp))
        .load(job, work, Stage(stages, stage), tile);
  };
  int tile = walk.below(job, work.key_tiles.end);
  if (walk.holds(tile)) {
    queries.template copy_rows<kWarpRows>(
        first_row, query_row(job, work, first_row + lane_id() % kWarpRows), job.problem.qk_dim);
    load(0, tile);
    ptx::commit_copies();
  }
  const auto query_fragment = [&](uint32_t(&to)[4], int block, int step) {
    ptx::load_matrices(to, queries.fragment(first_row + 16 * block, step));
  };

  WarpAttention<E, General, Shape::kBlocks, Shape::kVDim> attention;
  const bool has_rows = first_row < live_queries(work).size() * job.tiling.heads;
  for (int stage = 0; walk.holds(tile); stage ^= 1) {
    const int next = walk.below(job, tile);
    ptx::await_copies<0>();
    __syncthreads();
    if (walk.holds(next)) load(stage ^ 1, next);
    ptx::commit_copies();
    const int first_key = tile * Shape::kKeys;
    const int keys = has_rows ? min(work.sequence.keys.end - first_key, Shape::kKeys) : 0;
#pragma unroll 1
    for (int key = 0; key < keys; key += kWarpKeys)
      attention.template attend<kWarpKeys>(job, work, first_row, query_fragment,
                                           Stage(stages, stage), key, first_key + key,
                                           walk.needs(job, clear, tile));
    tile = next;
  }
#pragma unroll
  for (int block = 0; block < Shape::kBlocks; ++block)
    store_rows<E>(attention.sums[block], attention.softmax[block], job, work,
                  first_row + 16 * block);
}

template <core::Element E, bool General, class Shape>
__global__ __launch_bounds__(kThreads, 2) void sm80_prefill(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) char tiles[];
  for_each_work(job, [&](const core::Work& work) {
    attend<E, General, Shape>(job, work, ptx::shared_address(tiles));
  });
}

}  // namespace rapt::cuda::sm80
