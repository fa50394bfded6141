// Prefill on mma.sync. See docs/kernels/sm80_prefill.md.
#pragma once

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/collective/warp_attention.cuh"
#include "cuda/scheduler/static_scheduler.cuh"

namespace rapt::cuda::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;

// Q and two stages in under 99 KB, which is all that sm_86, sm_89 and sm_120 give a block. 8-bit
// inputs land in the second stage, and are widened into the first.
template <class V>
struct Shape {
  static constexpr int kVDim = V::kVDim;
  // Two row blocks a warp halve the reads of K and V, where the registers allow.
  static constexpr int kBlocks = kVDim > 128 || (V::kGeneral && kVDim > 64) ? 1 : 2;
  static constexpr int kRows = kWarps * 16 * kBlocks;
  static constexpr int kKeys = (V::kWidens ? kVDim : V::kQkDim) > 128 ? 32 : 64;
  using Queries = SharedTile<kRows, V::kQkDim>;
  using Stage = KeyValueStage<kKeys, V::kQkDim, kVDim>;
  using LoadedStage = KeyValueStage<kKeys, V::kQkDim, kVDim, V::kWidens ? 1 : 2>;
  static constexpr int kSharedBytes = Queries::kBytes + Stage::kBytes + LoadedStage::kBytes;
  static_assert(kSharedBytes <= 97 * 1024);
};

template <class V>
RAPT_DEVICE void attend(const Job& job, const core::WorkTile& work, uint32_t memory) {
  using Shape = Shape<V>;
  using Stage = typename Shape::Stage;
  using LoadedStage = typename Shape::LoadedStage;
  constexpr int kWarpRows = 16 * Shape::kBlocks;
  constexpr int kCrowdedKeys = V::kInputs == Inputs::two_terms ? 16 : 32;
  constexpr int kWarpKeys = Shape::kBlocks * Shape::kVDim > 128 ? kCrowdedKeys : Shape::kKeys;
  const int warp = warp_id();
  const int first_row = warp * kWarpRows;
  const typename Shape::Queries queries{memory};
  const uint32_t stages = memory + Shape::Queries::kBytes;
  const KeyWalk<V::kGeneral> walk(job, work);
  const core::Range clear = clear_tiles<Shape::kKeys>(job, work);
  StageWidener<V, Stage> widener(job, work);
  const auto landing = [&](int stage) {
    return V::kWidens ? LoadedStage(stages + Stage::kBytes, 0) : LoadedStage(stages, stage);
  };
  const auto load = [&](int stage, int tile) {
    StageLoader<LoadedStage, kWarps>(job, work, unhoisted(warp))
        .load(job, work, landing(stage), tile);
    widener.fetch(job, work, tile);
  };
  int tile = walk.below(job, work.key_tiles.end);
  if (walk.holds(tile)) {
    load(0, tile);
    load_warp_queries<V, kWarpRows>(job, work, first_row, queries.from_row(first_row));
    ptx::cp_async_commit();
  }
  const auto query_fragment = [&](uint32_t(&to)[4], int block, int step) {
    ptx::load_matrices(to, queries.fragment(first_row + 16 * block, step));
  };

  WarpAttention<V, Shape::kBlocks> attention;
  attention.begin(job, work, first_row);
  const bool has_rows = first_row < live_queries(work).size() * job.tiling.heads;
  TwoLevelAccumulator<Shape::kVDim / 2> stowed[Shape::kBlocks];
  for (uint32_t step = 0; walk.holds(tile); ++step) {
    const int stage = V::kWidens ? 0 : step % 2;
    const int next = walk.below(job, tile);
    if (const auto due = Stowing::at<Shape::kKeys>(step, !walk.holds(next)); due.any())
        [[unlikely]] {
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block)
        stowed[block].exchange(due, attention.sums[block], attention.softmax[block]);
    }
    ptx::cp_async_wait<0>();
    __syncthreads();
    widener.widen(job, work, tile, landing(stage), Stage(stages, 0));
    if (walk.holds(next)) load(stage ^ 1, next);
    ptx::cp_async_commit();
    const int first_key = tile * Shape::kKeys;
    const int keys = has_rows ? min(work.sequence.keys.end - first_key, Shape::kKeys) : 0;
#pragma unroll 1
    for (int key = 0; key < keys; key += kWarpKeys)
      attention.template attend<kWarpKeys>(job, work, first_row, query_fragment,
                                           Stage(stages, stage), key, first_key + key,
                                           walk.needs(job, clear, tile));
    tile = next;
  }
  attention.finish(job, work);
#pragma unroll
  for (int block = 0; block < Shape::kBlocks; ++block)
    store_rows<V::kElement, V::kWidens>(attention.sums[block], attention.softmax[block], job, work,
                                        first_row + 16 * block);
}

template <class V>
__global__ __launch_bounds__(kThreads, 2) void sm80_prefill(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) char tiles[];
  for_each_work(
      job, [&](const core::WorkTile& work) { attend<V>(job, work, ptx::shared_address(tiles)); });
}

}  // namespace rapt::cuda::sm80
