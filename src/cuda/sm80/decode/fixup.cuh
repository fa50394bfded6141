// The stream-K fix-up: merging the partial results of an output tile that several CTA groups worked
// on. Fixed split-KV uses it too. The order of the additions is fixed.
#pragma once

#include "cuda/sm80/decode/reduction.cuh"

namespace rapt::cuda::decode {

// Brings some memory into the L1, with all the loads in flight at once. The result means nothing.
RAPT_DEVICE uint32_t touch(const void* first, uint32_t bytes) {
  constexpr uint32_t kSector = 32;
  constexpr uint32_t kAtOnce = 16;
  uint32_t junk = 0;
#pragma unroll 1
  for (uint32_t byte = threadIdx.x * kSector; byte < bytes; byte += kAtOnce * kThreads * kSector) {
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i)
      junk ^= ptx::load_byte_if(i * kThreads * kSector < bytes - byte,
                                static_cast<const char*>(first) + byte + i * kThreads * kSector);
  }
  return junk;
}

// The fix-up inside the attention launch, by the CTA that finishes last. All other splits have been
// written.
template <int VDim>
RAPT_DEVICE void fix_up(const DecodeJob& decode, const WorkRange& range) {
  const Job& job = decode.job;
  const core::WorkTile& work = range.work;
  const uint32_t splits = work.splits;
  const uint32_t split_slots = job.tiling.rows();
  const uint32_t vecs = vecs_in_row(job);
  const auto* states = static_cast<const float2*>(job.partials.states) + range.first_slot;
  const auto* values =
      static_cast<const Vec4<float>*>(job.partials.o_accum) + range.first_slot * vecs;
  const uint32_t slots = splits * split_slots;
  const uint32_t junk = __float_as_uint(states[min(4 * threadIdx.x, slots - 1)].x);
  hint::keep_load(junk ^ touch(values, slots * vecs * sizeof(*values)));

  core::Range rows = rows_of_cta(decode, work);
  rows.end = min(rows.end, live_queries(work).size() * job.tiling.heads);
  for_each_vec<VDim>(job, rows, [&](uint32_t tile_row, int vec) {
    Partial<float> partials[5];
#pragma unroll 1
    for (uint32_t first = 0; first < splits; first += 4) {
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t slot = min(first + i, splits - 1) * split_slots + tile_row;
        partials[i + 1].load(states[slot], values[slot * vecs + vec], first + i < splits);
      }
      partials[0] = Partial<float>::merge(partials);
    }
    const Row row = find_row(job, work, tile_row);
    store_finished(job, work.sequence, row.head, row.query, vec, partials[0]);
  });
}

// The fix-up as a launch of its own, for more partials than one CTA merges quickly. Each split's
// worker takes some rows. Eight threads work on a row, each with every eighth vector.
template <int VDim>
__global__ __launch_bounds__(kThreads) void stream_k_fixup(
    const __grid_constant__ DecodeJob decode) {
  constexpr int kOwnVecs = kVecs<VDim> / kVecStride;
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
  while (way_bits < kMostWayBits && 4 << way_bits < work.splits &&
         2 * kVecStride * rows << way_bits <= threads)
    ++way_bits;
  const int vec = (thread >> way_bits) % kVecStride;
  if (vec >= vecs_in_row(job)) return;
#pragma unroll 1
  for (int tile_row = thread >> (way_bits + kRowThreadBits); tile_row < rows;
       tile_row += threads >> (way_bits + kRowThreadBits)) {
    const Row row = find_row(job, work, tile_row);
    combine_vecs<float, kAtOnce, kOwnVecs>(
        job, work.sequence, row.head, row.query,
        {range.first_slot + tile_row, job.tiling.rows(), work.splits}, vec, 1 << way_bits);
  }
}

}  // namespace rapt::cuda::decode
