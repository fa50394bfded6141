// The end of a CTA that has one work range: the cross-warp reduction, and the fix-up.
#pragma once

#include "cuda/scheduler/counter.cuh"
#include "cuda/sm80/decode/marked_partials.cuh"
#include "cuda/sm80/decode/reduction.cuh"

namespace rapt::cuda::decode {

// A CTA's output tile. Those that share it lie a CTA group apart, and each has `slots` slots.
struct SplitTile {
  uint32_t rows;
  uint32_t split;
  TilePartials partials;
  Counter finished;

  RAPT_DEVICE SplitTile(Partials memory, const Counters& counters, uint32_t group_ctas,
                        uint32_t slots, uint32_t rows, uint32_t vecs, uint32_t split,
                        uint32_t splits)
      : rows(rows),
        split(split),
        partials{memory, vecs, (blockIdx.x - split * group_ctas) * slots, group_ctas * slots,
                 splits},
        finished(counters, blockIdx.x - split * group_ctas, splits) {}
};

// For while the first loads are in flight.
template <int Warps>
RAPT_DEVICE void ready_fixup(const SplitTile& tile) {
  if (Warps > 1 && tile.partials.splits > 1 && threadIdx.x >= 32 * (Warps - 1)) {
    if (lane_id() == 31) tile.finished.join();
    mark_unwritten(tile.partials, tile.split, tile.rows);
  }
  __syncwarp();
}

// Each warp has Slots rows in `of_warps`. The tile's last CTA calls finish(row, vec, total).
template <int Warps, int Slots, int VDim, class Finish>
RAPT_DEVICE void reduce_and_fix_up(const SplitTile& tile, float poison,
                                   const SharedRow<VDim>* of_warps, Finish finish) {
  constexpr int kThreads = 32 * Warps;
  constexpr int kOwn = Slots * kVecs<VDim> <= 2 * kThreads ? 1 : kWideVecs<VDim>;
  const TilePartials& partials = tile.partials;
  const core::Range rows{0, static_cast<int32_t>(tile.rows)};
  const bool is_split = Warps > 1 && partials.splits > 1;
  const bool is_last =
      is_split && threadIdx.x == kThreads - 1 && tile.finished.take() == partials.splits - 1;
  __syncwarp();
  const auto reduce = [&](auto store) {
    for_each_vec<VDim, kOwn, kThreads>(partials.vecs, rows, [&](int row, int vec, bool exists) {
      Partial<float, kOwn> total = merge_copies<Warps, kOwn>(
          Warps, vec,
          [&](uint32_t warp) -> const SharedRow<VDim>& { return of_warps[Slots * warp + row]; });
      if (total.state.empty()) total = {};
      total.state.row_sum += poison;
      if (exists) store(row, vec, total);
    });
  };
  if (!is_split) return reduce(finish);
  reduce([&](int row, int vec, const auto& total) {
    store_over_marks(partials, tile.split, row, vec, total);
  });
  if (!__syncthreads_or(is_last)) return;
  const auto fix_up = [&]<int Vecs, uint32_t AtOnce = kPartialsAtOnce<Vecs>> {
    for_each_vec<VDim, Vecs, kThreads>(partials.vecs, rows, [&](int row, int vec, bool exists) {
      const Partial<float, Vecs> total = merge_once_written<AtOnce, Vecs>(partials, row, vec);
      if (exists) finish(row, vec, total);
    });
  };
  if (partials.splits <= 4 && tile.rows * kVecs<VDim> <= kThreads)
    return fix_up.template operator()<1, 4>();
  with_fixup_width<VDim, kThreads>(tile.rows, partials.splits, fix_up);
}

}  // namespace rapt::cuda::decode
