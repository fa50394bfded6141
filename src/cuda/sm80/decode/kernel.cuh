// Decode on mma.sync. See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/scheduler/counter.cuh"
#include "cuda/scheduler/decode_tile_scheduler.cuh"
#include "cuda/scheduler/page_check.cuh"
#include "cuda/sm80/decode/fixup.cuh"

namespace rapt::cuda::decode {

template <class Mainloop>
inline constexpr int kSharedBytes = core::greater<int>(Mainloop::kStageBytes,
                                                       sizeof(ReductionBuffer<Mainloop::V::kVDim>));

RAPT_DEVICE void prefetch_queries(const Job& job, const core::WorkTile& work) {
  const core::View& q = job.problem.q;
  const int bytes = core::bytes_of(q.element) == 1 ? 1 : 2;
  const Row row = find_row(job, work, threadIdx.x / 2);
  const int column = threadIdx.x % 2 * 64;
  ptx::prefetch_to_l2(
      static_cast<const char*>(q.data) +
          bytes * (core::query_offset(q, work.sequence, row.head, row.query) + column),
      row.exists && column < job.problem.qk_dim);
}

// With no planning kernel to check the page table, the splits of an output tile divide its entries
// among them. A NaN in one split then reaches the whole row. Rows of padding are written by every
// split, so with those each checks all the entries.
RAPT_DEVICE void check_pages(const DecodeJob& decode, WorkRange& range) {
  const core::Problem& problem = decode.job.problem;
  if (problem.keys.storage != core::Storage::paged || !decode.schedules_itself()) [[likely]]
    return;
  core::WorkTile& work = range.work;
  const bool divided = work.splits > 1 && work.queries.end <= work.sequence.queries;
  const bool bad = finds_bad_page<kThreads, 4>(
      problem.pages, work.sequence, divided ? range.split : 0, divided ? work.splits : 1);
  if (bad) [[unlikely]]
    atomicExch(&work.sequence.poison, NAN);
}

// A Mainloop, DirectMainloop or StagedMainloop, takes each warp through one work range's keys.
template <class Mainloop>
__global__ __launch_bounds__(kThreads, Mainloop::kResidentCtas) void sm80_decode(
    const __grid_constant__ DecodeJob decode) {
  constexpr int kVDim = Mainloop::V::kVDim;
  extern __shared__ __align__(128) char memory[];
  const Job& job = decode.job;
  if (!decode.shares_step()) ptx::pdl_trigger();
  ptx::fetch_argument(decode);
  DecodeTileScheduler<kThreads, Mainloop::kKeys> scheduler(decode);
  const WorkRange& range = scheduler.range();
  for (;;) {
    // Find the next work range. Even a CTA with none must check its speculation.
    if (!scheduler.advance(decode)) {
      if (scheduler.mispredicted(scheduler.reread_length(decode))) continue;
      break;
    }

    // Start the loads. A speculative range is only prefetched until the earlier kernels have ended.
    Mainloop mainloop(decode, range.work, memory);
    if (scheduler.speculating()) {
      prefetch_queries(job, range.work);
      mainloop.prefetch();
    }
    const int32_t reread = scheduler.reread_length(decode);
    mainloop.start();
    if (scheduler.mispredicted(reread)) [[unlikely]] {
      mainloop.abandon();
      continue;
    }

    const bool is_split = decode.schedules_itself() && range.work.splits > 1;
    const bool reports = is_split && threadIdx.x == kThreads - 1;
    const auto finished = [&] { return Counter(job.counters, range.first_cta, range.work.splits); };
    // One thread lists a split range for the fix-up kernel, or readies its tile's counter.
    if (reports) {
      if (decode.lists_fixups()) decode.fixup_entry(range.split == 0) = range;
      if (decode.fixup_list == nullptr) finished().join();
    }
    check_pages(decode, scheduler.range());
    __syncwarp();

    // The main loop, the cross-warp reduction, and the fix-up if this CTA is its tile's last.
    mainloop.run();
    reduce_and_store(decode, range.work, mainloop,
                     *reinterpret_cast<ReductionBuffer<kVDim>*>(memory));
    if (is_split && decode.fixup_list == nullptr) {
      __syncthreads();
      if (__syncthreads_or(reports && finished().take_in_order() == range.work.splits - 1U))
        fix_up<kVDim>(decode, range);
    }
    // The other CTAs of the cluster may still be reading this one's shared memory.
    if (decode.groups.cluster_bits > 0) ptx::cluster_wait();
    if (scheduler.is_last_range()) break;
    scheduler.end_range();
  }

  // This comes last, where no call has to jump over it.
  if (!job.problem.fills_unowned_rows() || !decode.schedules_itself()) [[likely]]
    return;
  __syncthreads();
  fill_unowned_rows<kThreads>(job.problem, blockIdx.x, gridDim.x);
}

}  // namespace rapt::cuda::decode
