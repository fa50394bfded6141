// The mma.sync prefill's main loop and epilogue, for one work tile.
#pragma once

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/collective/warp_attention.cuh"
#include "cuda/sm80/prefill/config.cuh"

namespace rapt::cuda::sm80 {

template <class V>
RAPT_DEVICE void attend(const Job& job, const core::WorkTile& work, uint32_t memory) {
  using Config = Config<V>;
  using Stage = typename Config::Stage;
  using LoadedStage = typename Config::LoadedStage;
  constexpr int kWarpRows = 16 * Config::kMTiles;
  constexpr int kCrowdedKeys = V::kInputPath == InputPath::two_terms ? 16 : 32;
  constexpr int kWarpKeys = Config::kMTiles * Config::kVDim > 128 ? kCrowdedKeys : Config::kKeys;
  const int warp = warp_id();
  const int first_row = warp * kWarpRows;
  const typename Config::Queries queries{memory};
  const uint32_t stages = memory + Config::Queries::kBytes;
  core::Range key_tiles = work.key_tiles;
  core::Range interior = interior_tiles<Config::kKeys>(job, work);
  if (V::kHasModifiers && job.problem.ranges) {
    const Reach reach = find_reach(job, work);
    key_tiles = reach.key_tiles;
    interior = tiling_with<Config::kKeys>(job).tiles_within(reach.by_all);
  }
  const KeyWalk<V::kHasModifiers> walk(job, work, key_tiles.begin);
  StageDequantizer<V, Stage> dequantizer(job, work);
  const auto landing = [&](int stage) {
    return V::kDequantizes ? LoadedStage(stages + Stage::kBytes, 0) : LoadedStage(stages, stage);
  };
  const auto load = [&](int stage, int tile) {
    StageLoader<LoadedStage, kWarps>(job, work, hint::no_hoist(warp))
        .load(job, work, landing(stage), tile);
    dequantizer.fetch(job, work, tile);
  };

  // Prologue: start to load Q and the last key tile.
  int tile = walk.below(job, key_tiles.end);
  if (walk.holds(tile)) {
    load(0, tile);
    load_warp_queries<V, kWarpRows>(job, work, first_row, queries.from_row(first_row));
    ptx::cp_async_commit();
  }
  const auto query_fragment = [&](uint32_t(&to)[4], int m, int step) {
    ptx::load_matrices(to, queries.fragment(first_row + 16 * m, step));
  };

  WarpAttention<V, Config::kMTiles> attention;
  attention.begin(job, work, first_row);
  const bool has_rows = first_row < live_queries(work).size() * job.tiling.heads;
  TwoLevelAccumulator<Config::kVDim / 2> outer_accum[Config::kMTiles];
  for (uint32_t step = 0; walk.holds(tile); ++step) {
    const int stage = V::kDequantizes ? 0 : step % 2;
    const int next = walk.below(job, tile);
    // Two-level accumulation.
    if (const auto due = AccumFlush::at<Config::kKeys>(step, !walk.holds(next)); due.any())
        [[unlikely]] {
#pragma unroll
      for (int m = 0; m < Config::kMTiles; ++m)
        outer_accum[m].exchange(due, attention.o_accum[m], attention.softmax[m]);
    }

    // Wait for this tile, dequantise it if it is 8-bit, and start to load the next.
    ptx::cp_async_wait<0>();
    __syncthreads();
    dequantizer.dequantize(job, work, tile, landing(stage), Stage(stages, 0));
    if (walk.holds(next)) load(stage ^ 1, next);
    ptx::cp_async_commit();

    // QK, softmax and PV.
    const int first_key = tile * Config::kKeys;
    const int keys = has_rows ? min(work.sequence.keys.end - first_key, Config::kKeys) : 0;
#pragma unroll 1
    for (int key = 0; key < keys; key += kWarpKeys)
      attention.template attend<kWarpKeys, true>(job, work, first_row, query_fragment,
                                                 Stage(stages, stage), key, first_key + key,
                                                 walk.needs(job, interior, tile));
    tile = next;
  }

  // Epilogue.
  attention.finish(job, work);
#pragma unroll
  for (int m = 0; m < Config::kMTiles; ++m)
    store_rows<V::kElement, V::kDequantizes>(attention.o_accum[m], attention.softmax[m], job, work,
                                             first_row + 16 * m);
}

}  // namespace rapt::cuda::sm80
