// The block-scaled prefill's main loop and epilogue, for one work tile.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/sm120/prefill/config.cuh"

namespace rapt::cuda::sm120 {

// Calls visit.operator()<Q, K>() with the elements of q and k.
template <bool HasModifiers, class Visit>
RAPT_DEVICE void with_elements(const core::Problem& problem, Visit visit) {
  using enum core::Element;
  if constexpr (HasModifiers) {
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

template <class Config>
RAPT_DEVICE void attend(const Job& job, const core::WorkTile& work,
                        typename Config::SharedStorage& shared) {
  constexpr bool kHasModifiers = Config::kHasModifiers;
  const int warp = warp_id();
  const int first_row = 16 * warp;
  const int first_loaded = kWarpLoads * warp;
  const bool loads = Config::kKeys == kWarps * kWarpLoads || first_loaded < Config::kKeys;
  const KeyWalk<kHasModifiers> walk(job, work);
  const core::Range interior = interior_tiles<Config::kKeys>(job, work);

  // Prologue: start to load Q and the last key tile.
  int tile = walk.below(job, work.key_tiles.end);
  if (walk.holds(tile)) {
    load_queries(shared.queries, job, work, first_row);
    auto& first = shared.stages[0];
    if (loads) first.place(first_loaded, first.fetch(job, work, tile, first_loaded));
    ptx::cp_async_commit();
  }

  Softmax<kHasModifiers> softmax;
  typename Config::Values values;
  const bool has_rows = first_row < live_queries(work).size() * job.tiling.heads;
  for (int parity = 0; walk.holds(tile); parity ^= 1) {
    const auto& stage = shared.stages[parity];
    auto& spare = shared.stages[parity ^ 1];
    const int next = walk.below(job, tile);
    const bool loads_next = loads && walk.holds(next);

    // Wait for this tile, and start to load the next.
    ptx::cp_async_wait<0>();
    __syncthreads();
    typename Config::Stage::Fetched fetched{};
    if (loads_next) fetched = spare.fetch(job, work, next, hint::no_hoist(first_loaded));
    ptx::cp_async_commit();

    // QK, softmax and PV.
    const int first_key = tile * Config::kKeys;
    const int keys = has_rows ? min(work.sequence.keys.end - first_key, Config::kKeys) : 0;
#pragma unroll 1
    for (int key = 0; key < keys; key += Config::kWarpKeys) {
      float scores[Config::kWarpKeys / 2] = {};
      with_elements<kHasModifiers>(job.problem, [&]<core::Element Q, core::Element K>() {
        add_dot_products<Q, K>(scores, shared.queries, hint::no_hoist(first_row), stage.keys, key);
      });
      make_scores<kHasModifiers>(scores, job, work, first_row, first_key + key,
                                 walk.needs(job, interior, tile),
                                 TileFromWork<kMaskElement>{job, work, first_key + key});
      if (softmax.template compute_p<kMaskElement>(scores, job)) values.rescale(softmax);
      values.add(scores, stage.values, key);
    }

    // The next tile's scales have arrived in registers by now.
    if (loads_next) spare.place(hint::no_hoist(first_loaded), fetched);
    tile = next;
  }

  // Epilogue.
  values.finish(softmax);
  store_rows<kMaskElement, true>(values.o_accum, softmax, job, work, first_row);
}

}  // namespace rapt::cuda::sm120
