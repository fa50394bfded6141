// Decode's one-range kernel, for the calls whose time is mostly a start and an end. A CTA has one
// work range, which it keeps in registers, and takes it through the direct or the byte main loop.
// See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/scheduler/one_range_scheduler.cuh"
#include "cuda/sm80/decode/one_range_end.cuh"

namespace rapt::cuda::decode {

// Where a CTA's results go. It waits in shared memory during the main loop, to hold no registers.
struct Destination {
  core::WorkTile work;
  uint32_t split;

  RAPT_DEVICE SplitTile tile(const OneRangeJob& decode) const {
    const Job& job = decode.job;
    return SplitTile(job.partials, job.counters, decode.grid.kv_heads.value, job.tiling.rows(),
                     (work.queries.end - work.queries.begin) * job.tiling.heads, vecs_in_row(job),
                     split, work.splits);
  }
};

template <class Mainloop, int Warps = Mainloop::kKeys / 16,
          int Resident = one_range_warps(Mainloop::V::kVDim, Mainloop::V::kDequantizes) / Warps>
__global__ __launch_bounds__(32 * Warps, Resident) void sm80_decode_one_range(
    const __grid_constant__ OneRangeJob decode) {
  extern __shared__ __align__(128) char memory[];
  auto* of_warps = reinterpret_cast<SharedRow<Mainloop::V::kVDim>*>(memory);
  const Job& job = decode.job;
  if (Warps > 1) fetch_job(decode);
  if (!shares_step(job.problem)) ptx::pdl_trigger();

  // Find the work range, and start its loads.
  Destination to;
  if (!OneRangeScheduler<32 * Warps, Mainloop::kKeys>(decode).find(to.work, to.split)) return;
  Mainloop mainloop(job, to.work, memory);
  ptx::pdl_wait();
  mainloop.start();
  if constexpr (Warps > 1 && !Mainloop::V::kDequantizes) mainloop.prefetch_if_short();

  Destination& kept = in_shared_memory<Destination>();
  if (threadIdx.x == 0) kept = to;
  prefetch_head_scale(job.problem.out, to.work.sequence.index, to.work.first_head);
  __syncthreads();
  ready_fixup<Warps>(to.tile(decode));
  mainloop.run(kept.work);
  write_rows(job.tiling.rows(), mainloop, of_warps);
  __syncthreads();

  const Destination again = kept;
  const core::WorkTile& work = again.work;
  const auto finish = [&](uint32_t tile_row, uint32_t vec, const auto& total) {
    const Row row = find_row(job, work, tile_row);
    store_finished<false, true>(job, work.sequence, row.head, row.query, vec, total);
  };
  reduce_and_fix_up<Warps, 16>(again.tile(decode), work.sequence.poison, of_warps, finish);
}

}  // namespace rapt::cuda::decode
