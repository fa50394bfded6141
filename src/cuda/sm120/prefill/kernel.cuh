// MXFP8 prefill on block-scaled mma.sync. See docs/kernels/sm120_prefill.md.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/scheduler/static_scheduler.cuh"
#include "cuda/sm120/prefill/values.cuh"

namespace rapt::cuda::sm120 {

inline constexpr int kRows = 16 * kWarps;
inline constexpr auto kHalf = core::Element::bf16;  // the type of a 16-bit mask

// The general variant takes any scores, either element and any blocks of V.
template <int QkDim, int VDim, bool General>
struct Shape {
  static constexpr bool kGeneral = General;
  static constexpr int kKeys = VDim > 128 ? 32 : 64;
  static constexpr int kWarpKeys = General ? 32 : kKeys;
  using Values = std::conditional_t<General, WidenedValues<kKeys, VDim>, ScaledValues<kKeys, VDim>>;

  struct Stage {
    using Keys = BlockedRows<kKeys, QkDim>;
    struct Fetched {
      typename Keys::Fetched keys;
      typename Values::Stage::Fetched values;
    };

    Keys keys;
    typename Values::Stage values;

    RAPT_DEVICE Fetched fetch(const Job& job, const core::WorkTile& work, int tile, int first_row) {
      const uint32_t first_key = static_cast<uint32_t>(tile) * kKeys;
      const StoredRow key = StoredRow::of_key(job.problem.k, job, work,
                                              first_key + first_row + lane_id() % kWarpLoads);
      return {keys.fetch(first_row, key, job.problem.k, job.problem.qk_dim),
              values.fetch(job, work, first_key, first_row)};
    }

    RAPT_DEVICE void place(int first_row, const Fetched& fetched) {
      keys.place(first_row, fetched.keys);
      values.place(fetched.values);
    }
  };

  struct Shared {
    BlockedRows<kRows, QkDim> queries;
    Stage stages[2];
  };
  static_assert(sizeof(Shared) <= 98 * 1024, "SM120 gives a block 99 KB");
};

// Calls visit.operator()<Q, K>() with the elements of q and k.
template <bool General, class Visit>
RAPT_DEVICE void with_elements(const core::Problem& problem, Visit visit) {
  using enum core::Element;
  if constexpr (General) {
    if (problem.q.element == e5m2 && problem.k.element == e5m2)
      return visit.template operator()<e5m2, e5m2>();
    if (problem.q.element == e5m2) return visit.template operator()<e5m2, e4m3>();
    if (problem.k.element == e5m2) return visit.template operator()<e4m3, e5m2>();
  }
  visit.template operator()<e4m3, e4m3>();
}

template <class Queries>
RAPT_DEVICE void load_queries(Queries& queries, const Job& job, const core::WorkTile& work,
                              int first_row) {
#pragma unroll 1
  for (int first = first_row; first < first_row + 16; first += kWarpLoads) {
    const StoredRow row = StoredRow::of_query(job, work, first + lane_id() % kWarpLoads);
    queries.place(first, queries.fetch(first, row, job.problem.q, job.problem.qk_dim));
  }
}

template <class Shape>
RAPT_DEVICE void attend(const Job& job, const core::WorkTile& work,
                        typename Shape::Shared& shared) {
  constexpr bool kGeneral = Shape::kGeneral;
  const int warp = warp_id();
  const int first_row = 16 * warp;
  const int first_loaded = kWarpLoads * warp;
  const bool loads = Shape::kKeys == kWarps * kWarpLoads || first_loaded < Shape::kKeys;
  const KeyWalk<kGeneral> walk(job, work);
  const core::Range clear = clear_tiles<Shape::kKeys>(job, work);
  int tile = walk.below(job, work.key_tiles.end);
  if (walk.holds(tile)) {
    load_queries(shared.queries, job, work, first_row);
    auto& first = shared.stages[0];
    if (loads) first.place(first_loaded, first.fetch(job, work, tile, first_loaded));
    ptx::cp_async_commit();
  }

  Softmax<kGeneral> softmax;
  typename Shape::Values values;
  const bool has_rows = first_row < live_queries(work).size() * job.tiling.heads;
  for (int turn = 0; walk.holds(tile); turn ^= 1) {
    const auto& stage = shared.stages[turn];
    auto& spare = shared.stages[turn ^ 1];
    const int next = walk.below(job, tile);
    const bool loads_next = loads && walk.holds(next);
    ptx::cp_async_wait<0>();
    __syncthreads();
    typename Shape::Stage::Fetched fetched{};
    if (loads_next) fetched = spare.fetch(job, work, next, unhoisted(first_loaded));
    ptx::cp_async_commit();

    const int first_key = tile * Shape::kKeys;
    const int keys = has_rows ? min(work.sequence.keys.end - first_key, Shape::kKeys) : 0;
#pragma unroll 1
    for (int key = 0; key < keys; key += Shape::kWarpKeys) {
      float scores[Shape::kWarpKeys / 2] = {};
      with_elements<kGeneral>(job.problem, [&]<core::Element Q, core::Element K>() {
        add_dot_products<Q, K>(scores, shared.queries, unhoisted(first_row), stage.keys, key);
      });
      make_scores<kGeneral>(scores, job, work, first_row, first_key + key,
                            walk.needs(job, clear, tile),
                            TileFromWork<kHalf>{job, work, first_key + key});
      if (softmax.template weigh<kHalf>(scores, job)) values.rescale(softmax);
      values.add(scores, stage.values, key);
    }
    if (loads_next) spare.place(unhoisted(first_loaded), fetched);
    tile = next;
  }
  values.finish(softmax);
  store_rows<kHalf, true>(values.sums, softmax, job, work, first_row);
}

template <class Shape>
__global__ __launch_bounds__(kThreads, 1) void sm120_prefill(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) char tiles[];
  for_each_work(job, [&](const core::WorkTile& work) {
    attend<Shape>(job, work, *reinterpret_cast<typename Shape::Shared*>(tiles));
  });
}

}  // namespace rapt::cuda::sm120
