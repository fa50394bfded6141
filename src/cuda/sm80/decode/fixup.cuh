// The stream-K fix-up: merging the partial results of an output tile that several CTA groups worked
// on. Fixed split-KV uses it too. The order of the additions is fixed.
#pragma once

#include "cuda/sm80/decode/reduction.cuh"

namespace rapt::cuda::decode {

// The fix-up inside the attention launch, by the CTA that finishes last. All other splits have been
// written.
template <int VDim>
RAPT_DEVICE void fix_up(const DecodeJob& decode, const WorkRange& range) {
  const Job& job = decode.job;
  const core::WorkTile& work = range.work;
  const uint32_t stride = decode.splits_by_sequence()
                              ? SequenceSplits::slots_of_split(job.tiling, work)
                              : job.tiling.rows();
  const TilePartials partials{job.partials, static_cast<uint32_t>(vecs_in_row(job)),
                              static_cast<uint32_t>(range.first_slot), stride,
                              static_cast<uint32_t>(work.splits)};
  core::Range rows = rows_of_cta(decode, work);
  rows.end = min(rows.end, live_queries(work).size() * job.tiling.heads);
  with_fixup_width<VDim, kThreads>(rows.size(), work.splits, [&]<int Vecs> {
    for_each_vec<VDim, Vecs>(
        partials.vecs, rows, [&](uint32_t tile_row, uint32_t vec, bool exists) {
          const Partial<float, Vecs> total =
              partials.merge<kPartialsAtOnce<Vecs>, Vecs>(tile_row, vec, [](float, float) {});
          const Row row = find_row(job, work, tile_row);
          if (exists)
            store_finished<false, true>(job, work.sequence, row.head, row.query,
                                        VDim > 128 ? hint::no_hoist(vec) : vec, total);
        });
  });
}

// The fix-up as a launch of its own, for more partials than one CTA merges quickly. Each split's
// worker takes some rows. Eight threads work on a row, each with every eighth vector.
template <int VDim>
__global__ __launch_bounds__(kThreads) void stream_k_fixup(
    const __grid_constant__ DecodeJob decode) {
  constexpr int kOwnVecs = kWideVecs<VDim>;
  constexpr int kRowThreadBits = 3;
  static_assert(1 << kRowThreadBits == kVecStride);
  constexpr int kAtOnce = 32 / core::greater(kOwnVecs, 4);
  const Job& job = decode.job;
  ptx::pdl_trigger_and_wait(decode);
  const WorkRange range = decode.fixup_list[blockIdx.x];
  const core::WorkTile& work = range.work;
  if (work.splits <= 1) return;
  const int thread = range.split * kThreads + threadIdx.x;
  const int threads = work.splits * kThreads;
  const int rows = live_queries(work).size() * job.tiling.heads;
  int way_bits = 0;
  while (way_bits < most_way_bits(job) && 4 << way_bits < work.splits &&
         2 * kVecStride * rows << way_bits <= threads)
    ++way_bits;
  const int vec = (thread >> way_bits) % kVecStride;
  if (vec >= vecs_in_row(job)) return;
#pragma unroll 1
  for (int tile_row = thread >> (way_bits + kRowThreadBits); tile_row < rows;
       tile_row += threads >> (way_bits + kRowThreadBits)) {
    const Row row = find_row(job, work, tile_row);
    combine_vecs<float, kAtOnce, kOwnVecs, false, true>(
        job, work.sequence, row.head, row.query,
        {range.first_slot + tile_row, job.tiling.rows(), work.splits}, vec, 1 << way_bits);
  }
}

}  // namespace rapt::cuda::decode
