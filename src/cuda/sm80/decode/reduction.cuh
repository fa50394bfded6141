// Decode's cross-warp reduction: merges the results of a CTA's warps, and then of a cluster's CTAs,
// through shared memory.
#pragma once

#include "cuda/collective/fragment.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/sm80/decode/merge.cuh"

namespace rapt::cuda::decode {

// A warp has 16 slots of these, or 8. They take the place of the main loop's stages in shared
// memory.
template <int VDim>
struct SharedRow {
  float4 vecs[kVecs<VDim>];
  float2 state;
  float padding[6];
};

template <int VDim, int Warps = kWarps>
inline constexpr int kReductionBytes = 16 * Warps * sizeof(SharedRow<VDim>);

template <int Slots = 16, class Mainloop, int VDim>
RAPT_DEVICE void write_rows(int rows, const Mainloop& mainloop, SharedRow<VDim>* of_warps) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (8 * r >= rows) break;
    SharedRow<VDim>& row = of_warps[Fragment::tile_row(threadIdx.x / 32 * Slots, r)];
    const core::SoftmaxState<float> state = mainloop.state(r);
    row.state = {state.row_max, state.row_sum};
    mainloop.write_o_accum(r, &row.vecs[0].x);
  }
}

// Merges a row over `count` copies of it, which is at most Most.
template <uint32_t Most, int Vecs, class Copy>
RAPT_DEVICE Partial<float, Vecs> merge_copies(uint32_t count, uint32_t vec, Copy copy) {
  __builtin_assume(count <= Most);
  return merge_partials<Most, Vecs>(
      count, [&](uint32_t i) { return copy(i).state; },
      [&](uint32_t i, int n) { return copy(i).vecs[vec + n * kVecStride]; });
}

// The rows of a work tile that this CTA of its cluster stores.
RAPT_DEVICE core::Range rows_of_cta(const DecodeJob& decode, const core::WorkTile& work) {
  return decode.groups.part_of({0, work.queries.size() * decode.job.tiling.heads}, blockIdx.x);
}

template <int VDim, class Mainloop>
RAPT_DEVICE void reduce_and_store(const DecodeJob& decode, const core::WorkTile& work,
                                  const Mainloop& mainloop, SharedRow<VDim>* of_warps) {
  using Row = SharedRow<VDim>;
  const Job& job = decode.job;
  const CtaGroups& groups = decode.groups;
  const core::Range rows{0, work.queries.size() * job.tiling.heads};
  write_rows(rows.end, mainloop, of_warps);
  __syncthreads();
  const auto over_warps = [&]<int Vecs>(uint32_t row, uint32_t vec) {
    return merge_copies<kWarps, Vecs>(
        kWarps >> decode.row_warp_bits, vec,
        [&](uint32_t i) -> const Row& { return of_warps[row + (16 * i << decode.row_warp_bits)]; });
  };
  if (groups.cluster_bits == 0) {
    constexpr int kOwn = kWideVecs<VDim>;
    for_each_vec<VDim, kOwn>(vecs_in_row(job), rows, [&](int row, int vec, bool exists) {
      const auto total = over_warps.template operator()<kOwn>(row, vec);
      if (exists)
        store_row_part<float, kOwn, true>(job, work, row, VDim > 128 ? hint::no_hoist(vec) : vec,
                                          total);
    });
    return;
  }

  // A cluster has so few rows that the CTA's results fit behind the first warp's.
  Row* of_cta = of_warps + kMostClusterRows;
  for_each_vec<VDim, 1>(vecs_in_row(job), rows, [&](int row, int vec, bool exists) {
    const Partial<float> total = over_warps.template operator()<1>(row, vec);
    if (exists && vec == 0) of_cta[row].state = {total.state.row_max, total.state.row_sum};
    if (exists) of_cta[row].vecs[vec] = reinterpret_cast<const float4&>(total.values);
  });
  __syncwarp();
  ptx::cluster_sync();
  for_each_vec<VDim, 1>(
      vecs_in_row(job), rows_of_cta(decode, work), [&](int row, int vec, bool exists) {
        const Partial<float> total = merge_copies<1 << kMostClusterBits, 1>(
            groups.cluster_size(), vec,
            [&](uint32_t rank) -> const Row& { return ptx::in_cta(of_cta[row], rank); });
        if (exists)
          store_row_part<float, 1, true>(job, work, row, VDim > 128 ? hint::no_hoist(vec) : vec,
                                         total);
      });
  __syncwarp();
  ptx::cluster_arrive();
}

}  // namespace rapt::cuda::decode
