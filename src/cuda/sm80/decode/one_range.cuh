// Decode's one-range kernel, for the calls whose time is mostly a start and an end. A CTA has one
// work range, which it keeps in registers, and takes it through the direct main loop.
// See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/scheduler/counter.cuh"
#include "cuda/scheduler/one_range_scheduler.cuh"
#include "cuda/sm80/decode/mainloop_direct.cuh"
#include "cuda/sm80/decode/marked_partials.cuh"
#include "cuda/sm80/decode/reduction.cuh"

namespace rapt::cuda::decode {

// Where a CTA's results go. It waits in shared memory during the main loop, to hold no registers.
struct Destination {
  core::WorkTile work;
  uint32_t split;

  RAPT_DEVICE int32_t rows(const Job& job) const {
    return (work.queries.end - work.queries.begin) * job.tiling.heads;
  }

  RAPT_DEVICE uint32_t first_cta(const OneRangeJob& decode) const {
    return blockIdx.x - split * decode.grid.kv_heads.value;
  }

  RAPT_DEVICE Counter finished(const OneRangeJob& decode) const {
    return Counter(decode.job.counters, first_cta(decode), work.splits);
  }

  RAPT_DEVICE TilePartials partials(const OneRangeJob& decode) const {
    const uint32_t slots = decode.job.tiling.rows();
    return {decode.job, first_cta(decode) * slots, decode.grid.kv_heads.value * slots,
            static_cast<uint32_t>(work.splits)};
  }
};

// The cross-warp reduction, and then the fix-up if this CTA is its tile's last.
template <int VDim, int Warps>
RAPT_DEVICE void reduce_and_fix_up(const OneRangeJob& decode, const Destination to,
                                   const SharedRow<VDim>* of_warps) {
  constexpr int kOwn = Warps > kWarps ? 1 : kWideVecs<VDim>;
  const Job& job = decode.job;
  const core::WorkTile& work = to.work;
  const core::Range rows{0, to.rows(job)};
  const bool is_split = Warps > 1 && work.splits > 1;
  const bool is_last =
      is_split && threadIdx.x == 32 * Warps - 1 && to.finished(decode).take() == work.splits - 1U;
  __syncwarp();
  const auto finish = [&](uint32_t tile_row, uint32_t vec, const auto& total) {
    const Row row = find_row(job, work, tile_row);
    store_finished<false, true>(job, work.sequence, row.head, row.query, vec, total);
  };
  const auto reduce = [&](auto store) {
    for_each_vec<VDim, kOwn, 32 * Warps>(job, rows, [&](int row, int vec, bool exists) {
      Partial<float, kOwn> total = merge_copies<Warps, kOwn>(
          Warps, vec,
          [&](uint32_t warp) -> const SharedRow<VDim>& { return of_warps[16 * warp + row]; });
      if (total.state.empty()) total = {};
      total.state.row_sum += work.sequence.poison;
      if (exists) store(row, vec, total);
    });
  };
  if (!is_split) return reduce(finish);
  const TilePartials partials = to.partials(decode);
  reduce([&](int row, int vec, const auto& total) {
    store_over_marks(partials, to.split, row, vec, total);
  });
  if (!__syncthreads_or(is_last)) return;
  with_fixup_width<VDim, 32 * Warps>(rows.end, work.splits, [&]<int Vecs> {
    for_each_vec<VDim, Vecs, 32 * Warps>(job, rows, [&](int row, int vec, bool exists) {
      const Partial<float, Vecs> total = merge_once_written<Vecs>(partials, row, vec);
      if (exists) finish(row, vec, total);
    });
  });
}

template <class V, int Warps>
RAPT_DEVICE void run_one_range(const OneRangeJob& decode) {
  using Mainloop = DirectMainloop<V, false, Warps>;
  extern __shared__ __align__(128) char memory[];
  auto* of_warps = reinterpret_cast<SharedRow<V::kVDim>*>(memory);
  const Job& job = decode.job;

  // Find the work range, and start its loads.
  Destination to;
  if (!OneRangeScheduler<32 * Warps, Mainloop::kKeys>(decode).find(to.work, to.split)) return;
  Mainloop mainloop(job, to.work);
  ptx::pdl_wait();
  mainloop.start();
  if (Warps > 1) mainloop.prefetch_if_short(2);

  // While they are in flight, ready the fix-up.
  Destination& kept = in_shared_memory<Destination>();
  if (threadIdx.x == 0) kept = to;
  prefetch_head_scale(job.problem.out, to.work.sequence.index, to.work.first_head);
  __syncthreads();
  if (Warps > 1 && to.work.splits > 1 && threadIdx.x >= 32 * (Warps - 1)) {
    if (lane_id() == 31) to.finished(decode).join();
    mark_unwritten(to.partials(decode), to.split, to.rows(job));
  }
  __syncwarp();

  mainloop.run(kept.work);
  write_rows(job.tiling.rows(), mainloop, of_warps);
  __syncthreads();
  reduce_and_fix_up<V::kVDim, Warps>(decode, kept, of_warps);
}

// Dense tensors, and none of the rarer options.
inline bool is_plain(const OneRangeJob& decode) {
  const Job& job = decode.job;
  const core::Problem& problem = job.problem;
  return !problem.batch_invariant && problem.queries.storage == core::Storage::dense &&
         problem.keys.storage == core::Storage::dense && !decode.grid.proportional &&
         job.softcap == 0 && job.normalize_only && job.out_is_half4 && problem.served.least == 0 &&
         problem.served.most == core::kMaxTokens;
}

// A plain job, with what that implies as constants. A short call would otherwise wait for the
// instruction cache at each jump over the code for other calls.
RAPT_DEVICE OneRangeJob as_plain(OneRangeJob decode) {
  Job& job = decode.job;
  core::Problem& problem = job.problem;
  problem.queries.storage = problem.keys.storage = core::Storage::dense;
  problem.served = {};
  problem.alibi_slopes = problem.sinks = {};
  problem.out.scaling = core::Scaling::none;
  job.softcap = 0;
  job.normalize_only = job.out_is_half4 = true;
  decode.grid.proportional = false;
  decode.grid.sequence_splits = {};
  return decode;
}

template <class V, int Warps, bool Plain, int Resident = one_range_warps(V::kVDim) / Warps>
__global__ __launch_bounds__(32 * Warps, Resident) void sm80_decode_one_range(
    const __grid_constant__ OneRangeJob decode) {
  if (Plain) ptx::pdl_trigger();
  if (Warps > 1) fetch_job(decode);
  if constexpr (Plain) {
    run_one_range<V, Warps>(as_plain(decode));
  } else {
    if (!shares_step(decode.job.problem)) ptx::pdl_trigger();
    run_one_range<V, Warps>(decode);
  }
}

}  // namespace rapt::cuda::decode
