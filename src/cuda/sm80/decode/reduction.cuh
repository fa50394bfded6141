// Decode's cross-warp reduction: merges the results of a CTA's warps, and then of a cluster's CTAs,
// through shared memory. A thread has a vector of four columns of a row. This code runs once, at
// five cycles an instruction, so it is kept short and nearly free of branches.
#pragma once

#include "cuda/collective/combine.cuh"
#include "cuda/collective/fragment.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/sm80/decode/config.cuh"

namespace rapt::cuda::decode {

template <int VDim>
inline constexpr int kVecs = VDim / 4;

// The rows of a work tile that this CTA of its cluster stores.
RAPT_DEVICE core::Range rows_of_cta(const DecodeJob& decode, const core::WorkTile& work) {
  return decode.groups.part_of({0, work.queries.size() * decode.job.tiling.heads}, blockIdx.x);
}

// Calls visit(row, vec) for this thread's vectors of some rows.
template <int VDim, class Visit>
RAPT_DEVICE void for_each_vec(const Job& job, core::Range rows, Visit visit) {
#pragma unroll 1
  for (uint32_t at = rows.begin * kVecs<VDim> + threadIdx.x; at < rows.end * kVecs<VDim>;
       at += kThreads)
    if (const int vec = at % kVecs<VDim>; vec < vecs_in_row(job)) visit(at / kVecs<VDim>, vec);
}

// It takes the place of the main loop's stages in shared memory.
template <int VDim>
struct ReductionBuffer {
  struct Row {
    alignas(16) float values[VDim];
    alignas(8) core::SoftmaxState<float> state;
    float padding[6];
  };

  Row of_warps[kWarps * 16];

  // Merges one vector of a row over the first `count` of four copies of it.
  template <class Copy>
  static RAPT_DEVICE Partial<float> merge(int vec, uint32_t count, Copy copy) {
    Partial<float> partials[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const Row& row = copy(i < count ? i : 0);
      partials[i].load(reinterpret_cast<const float2&>(row.state),
                       reinterpret_cast<const Vec4<float>*>(row.values)[vec], i < count);
    }
    return Partial<float>::merge(partials);
  }
};

template <int VDim, class Mainloop>
RAPT_DEVICE void reduce_and_store(const DecodeJob& decode, const core::WorkTile& work,
                                  const Mainloop& mainloop, ReductionBuffer<VDim>& buffer) {
  using Row = typename ReductionBuffer<VDim>::Row;
  const Job& job = decode.job;
  const CtaGroups& groups = decode.groups;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (8 * r >= job.tiling.rows()) break;
    Row& row = buffer.of_warps[Fragment::tile_row(threadIdx.x / 32 * 16, r)];
    row.state = mainloop.state(r);
    mainloop.write_o_accum(r, row.values);
  }
  __syncthreads();
  const auto over_warps = [&](uint32_t row, int vec) {
    return buffer.merge(vec, kWarps >> decode.row_warp_bits, [&](uint32_t i) -> const Row& {
      return buffer.of_warps[row + (16 * i << decode.row_warp_bits)];
    });
  };
  if (groups.cluster_bits == 0) {
    for_each_vec<VDim>(job, rows_of_cta(decode, work), [&](int row, int vec) {
      store_row_part(job, work, row, vec, over_warps(row, vec));
    });
    return;
  }

  // A cluster has so few rows that the CTA's results fit behind the first warp's.
  Row* of_cta = buffer.of_warps + kMostClusterRows;
  for_each_vec<VDim>(job, {0, job.tiling.rows()}, [&](int row, int vec) {
    const Partial<float> partial = over_warps(row, vec);
    if (vec == 0) of_cta[row].state = partial.state;
    reinterpret_cast<Vec4<float>*>(of_cta[row].values)[vec] =
        reinterpret_cast<const Vec4<float>&>(partial.values);
  });
  __syncwarp();
  ptx::cluster_sync();
  for_each_vec<VDim>(job, rows_of_cta(decode, work), [&](int row, int vec) {
    store_row_part(job, work, row, vec,
                   buffer.merge(vec, groups.cluster_size(), [&](uint32_t rank) -> const Row& {
                     return ptx::in_cta(of_cta[row], rank);
                   }));
  });
  __syncwarp();
  ptx::cluster_arrive();
}

}  // namespace rapt::cuda::decode
