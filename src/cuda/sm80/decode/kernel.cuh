// Decode on mma.sync. See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/scheduler/counter.cuh"
#include "cuda/scheduler/decode_tile_scheduler.cuh"
#include "cuda/scheduler/page_check.cuh"
#include "cuda/sm80/decode/fixup.cuh"

namespace rapt::cuda::decode {

template <class Mainloop>
inline constexpr int kSharedBytes = core::greater(Mainloop::kStageBytes,
                                                  kReductionBytes<Mainloop::V::kVDim>);

// The splits of an output tile divide the page table's entries among them. A NaN in one split then
// reaches the whole row. Rows of padding are written by every split, so with those each checks all
// the entries. A main loop's own check is enough where the tile has all its sequence's rows.
template <class Mainloop>
RAPT_DEVICE void check_pages(const core::Problem& problem, core::WorkTile& work, int split) {
  if (problem.keys.storage != core::Storage::paged) return;
  if (Mainloop::kChecksPages && live_queries(work).size() == work.sequence.rows) return;
  const bool divided =
      !Mainloop::kRunsOn && work.splits > 1 && work.queries.end <= work.sequence.queries;
  const bool bad = finds_bad_page<kThreads, 4>(problem.pages, work.sequence, divided ? split : 0,
                                               divided ? work.splits : 1);
  if (bad) [[unlikely]]
    atomicExch(&work.sequence.poison, NAN);
}

// For the fix-up kernel, a word to each thread.
RAPT_DEVICE void list_fixup(const DecodeJob& decode, const WorkRange& range) {
  if (threadIdx.x < sizeof range / 4)
    reinterpret_cast<uint32_t*>(&decode.fixup_entry(range.split == 0))[threadIdx.x] =
        reinterpret_cast<const uint32_t*>(&range)[threadIdx.x];
}

// With simple lengths, only the two ends of the packed rows can belong to no sequence.
RAPT_DEVICE void fill_rows_of_no_sequence(const core::Problem& problem, bool simple_lengths) {
  if (!simple_lengths) {
    __syncthreads();
    return fill_unowned_rows<kThreads>(problem, blockIdx.x, gridDim.x);
  }
  const OwnedRows owned = in_shared_memory<OwnedRows>();
  core::RowGap gap;
  if (lane_id() == 0) gap = {0, owned.begin};
  if (lane_id() == 1) gap = {owned.end, problem.queries.capacity};
  fill_gap_of_each_lane(problem, gap, warp_id() * gridDim.x + blockIdx.x, kWarps * gridDim.x);
}

// A Mainloop, DirectMainloop or StagedMainloop, takes each warp through one work range's keys.
template <class Mainloop>
__global__ __launch_bounds__(kThreads, Mainloop::kResidentCtas) void sm80_decode(
    const __grid_constant__ DecodeJob decode) {
  constexpr int kVDim = Mainloop::V::kVDim;
  extern __shared__ __align__(128) char memory[];
  const Job& job = decode.job;
  fetch_job(decode);
  if (!shares_step(job.problem)) ptx::pdl_trigger();
  DecodeTileScheduler<kThreads, Mainloop::kKeys> scheduler(decode);
  WorkRange& range = scheduler.range();
  for (;;) {
    // Find the next work range. Even a CTA with none must check its speculation.
    if (!scheduler.advance(decode)) {
      if (scheduler.mispredicted(scheduler.reread_lengths(decode))) continue;
      break;
    }

    // Start the loads. For a speculative range, that is once the earlier kernels have ended.
    Mainloop mainloop(decode, range.work, memory);
    const SimpleLengths reread = scheduler.reread_lengths(decode);
    if constexpr (Mainloop::kRunsOn)
      mainloop.start(scheduler.further().end_after(range.work));
    else
      mainloop.start();
    if (scheduler.mispredicted(reread)) [[unlikely]] {
      mainloop.abandon();
      continue;
    }

    // A split range is listed for the fix-up kernel, or else one thread readies its tile's counter.
    // These are worked out twice, to hold no register during the main loop.
    const auto fixes_up = [&] { return range.work.splits > 1 && decode.fixup_list == nullptr; };
    const auto reports = [] { return hint::no_hoist_thread() == kThreads - 1; };
    const auto finished = [&] {
      return Counter(job.counters, range.first_cta, scheduler.ctas_in_tile(decode));
    };
    if (fixes_up() && reports()) finished().join();
    if (range.work.splits > 1 && decode.lists_fixups()) list_fixup(decode, range);
    check_pages<Mainloop>(job.problem, range.work, range.split);
    prefetch_head_scale(job.problem.out, range.work.sequence.index, range.work.first_head);
    __syncwarp();

    // The main loop, the cross-warp reduction, and the fix-up if this CTA is its tile's last.
    for (;; scheduler.take_further_split(decode)) {
      mainloop.run();
      reduce_and_store(decode, range.work, mainloop, reinterpret_cast<SharedRow<kVDim>*>(memory));
      if (!Mainloop::kRunsOn || scheduler.further().count == 0) break;
    }
    if (fixes_up() && scheduler.further().count == 0) {
      __syncthreads();
      if (__syncthreads_or(reports() &&
                           finished().take_in_order() == scheduler.ctas_in_tile(decode) - 1)) {
        fix_up<kVDim>(decode, range);
      }
    }
    // The other CTAs of the cluster may still be reading this one's shared memory.
    if (decode.groups.cluster_bits > 0) ptx::cluster_wait();
    if (!scheduler.end_range()) break;
  }

  // This comes last, where no call has to jump over it.
  if (job.problem.fills_unowned_rows())
    fill_rows_of_no_sequence(job.problem, scheduler.has_simple_lengths());
}

}  // namespace rapt::cuda::decode
