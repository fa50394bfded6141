// Decode's one-range kernel, for the calls whose time is mostly a start and an end. A CTA has one
// work range, which it keeps in registers, and takes it through the direct main loop. The queries
// are dense and fit one tile. See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/scheduler/counter.cuh"
#include "cuda/scheduler/decode_reader.cuh"
#include "cuda/scheduler/one_range.hpp"
#include "cuda/scheduler/page_check.cuh"
#include "cuda/sm80/decode/mainloop_direct.cuh"
#include "cuda/sm80/decode/marked_partials.cuh"
#include "cuda/sm80/decode/reduction.cuh"

namespace rapt::cuda::decode {

struct OneRangeJob {
  Job job;
  OneRangeGrid grid;
};

// A CTA's sequence, and its place among the CTA groups of that sequence.
struct GroupPlace {
  uint32_t sequence;
  uint32_t keys;
  uint32_t split;
  uint32_t groups;
};

RAPT_DEVICE uint32_t key_length(const core::Problem& problem, uint32_t sequence) {
  return narrowed(load_halves<uint32_t>(problem.keys.lens, sequence, problem.keys.capacity));
}

// Each sequence has one group, and the rest go by the keys. The whole warp calls this.
RAPT_DEVICE GroupPlace find_proportional_place(const OneRangeJob& decode, uint32_t group) {
  const core::Problem& problem = decode.job.problem;
  const uint32_t batch = problem.batch;
  const uint32_t lane = lane_id();
  const uint32_t keys = key_length(problem, min(lane, batch - 1));
  const auto reach = static_cast<uint32_t>(core::lesser(problem.keys.capacity, problem.left));
  const uint32_t own = lane < batch ? min(keys, reach) / 16 + 1 : 0;
  uint32_t end = own;
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kWholeWarp, end, distance);
    end += lane >= distance ? earlier : 0;
  }
  const uint32_t total = __reduce_add_sync(kWholeWarp, own);
  const uint32_t spare = batch * (decode.grid.groups_per_sequence.value - 1);
  const uint32_t first_group = lane + share_of(spare, end - own, total);
  const uint32_t end_group = lane + 1 + share_of(spare, end, total);
  const uint32_t sequence = __popc(__ballot_sync(kWholeWarp, end_group <= group));
  return {sequence, __shfl_sync(kWholeWarp, keys, sequence),
          __shfl_sync(kWholeWarp, group - first_group, sequence),
          __shfl_sync(kWholeWarp, end_group - first_group, sequence)};
}

RAPT_DEVICE GroupPlace find_place(const OneRangeJob& decode, uint32_t group) {
  const SmallDivisor each = decode.grid.groups_per_sequence;
  const uint32_t sequence = each.quotient(group);
  if (decode.job.problem.keys.lens) ptx::pdl_wait();
  if (decode.grid.proportional) return find_proportional_place(decode, group);
  return {sequence, key_length(decode.job.problem, sequence), group - sequence * each.value,
          each.value};
}

template <int Keys>
RAPT_DEVICE core::WorkTile make_range(const Job& job, const GroupPlace& place, int32_t kv_head) {
  const core::Problem& problem = job.problem;
  const bool valid = place.keys <= static_cast<uint32_t>(problem.keys.capacity);
  const SimpleLengths lengths{0, static_cast<uint32_t>(job.tiling.tokens), valid ? place.keys : 0};
  core::WorkTile work;
  work.sequence = lengths.as_served_sequence(problem, static_cast<int32_t>(place.sequence));
  work.sequence.poison = valid ? 0 : NAN;
  work.queries = {0, job.tiling.tokens};
  work.kv_head = kv_head;
  work.first_head = kv_head * job.tiling.heads;
  const core::Range all = tiling_with<Keys>(job).tiles_touching(work.sequence.keys);
  const uint32_t blocks = all.end - all.begin;
  const uint32_t splits = blocks <= kMostUnsplitBlocks ? 1 : min(place.groups, blocks);
  work.splits = static_cast<int32_t>(splits);
  work.key_tiles = {all.begin + static_cast<int32_t>(share_of(blocks, place.split, splits)),
                    all.begin + static_cast<int32_t>(share_of(blocks, place.split + 1, splits))};
  return work;
}

template <class V, int Warps, int Resident = one_range_warps(V::kVDim) / Warps>
__global__ __launch_bounds__(32 * Warps, Resident) void sm80_decode_one_range(
    const __grid_constant__ OneRangeJob decode) {
  using Mainloop = DirectMainloop<V, false, Warps>;
  constexpr int kVDim = V::kVDim;
  extern __shared__ __align__(128) char memory[];
  auto* of_warps = reinterpret_cast<SharedRow<kVDim>*>(memory);
  const Job& job = decode.job;
  ptx::pdl_trigger();
  if (Warps > 1) fetch_job(decode);

  // Find the work range, and start its loads.
  const uint32_t group = decode.grid.kv_heads.quotient(blockIdx.x);
  const uint32_t kv_heads = decode.grid.kv_heads.value;
  const GroupPlace place = find_place(decode, group);
  core::WorkTile work = make_range<Mainloop::kKeys>(job, place, blockIdx.x - group * kv_heads);
  if (place.split >= work.splits) return;
  Mainloop mainloop(job, work);
  ptx::pdl_wait();
  mainloop.start();
  if (Warps > 1) mainloop.prefetch_if_short(2);

  // While they are in flight, ready the fix-up and check the page table.
  const bool is_split = Warps > 1 && work.splits > 1;
  const uint32_t first_cta = blockIdx.x - place.split * kv_heads;
  const Counter finished(job.counters, first_cta, work.splits);
  const uint32_t rows = job.tiling.rows();
  const TilePartials partials{job, first_cta * rows, kv_heads * rows,
                              static_cast<uint32_t>(work.splits)};
  const bool reports = threadIdx.x == 32 * Warps - 1;
  if (is_split && threadIdx.x >= 32 * (Warps - 1)) {
    if (reports) finished.join();
    mark_unwritten(partials, place.split);
  }
  const bool bad_page =
      job.problem.keys.storage == core::Storage::paged &&
      finds_bad_page<32 * Warps, 1>(job.problem.pages, work.sequence, place.split, work.splits);
  __syncwarp();

  mainloop.run();
  write_rows(rows, mainloop, of_warps);
  if (__syncthreads_or(bad_page)) work.sequence.poison = NAN;

  // The cross-warp reduction, and then the fix-up if this CTA is its tile's last.
  const bool is_last = is_split && reports && finished.take() == work.splits - 1U;
  __syncwarp();
  const auto finish = [&](uint32_t tile_row, uint32_t vec, const auto& total) {
    const Row row = find_row(job, work, tile_row);
    store_finished(job, work.sequence, row.head, row.query, vec, total);
  };
  constexpr int kOwn = Warps > kWarps ? 1 : kWideVecs<kVDim>;
  const core::Range all_rows{0, job.tiling.rows()};
  const auto reduce = [&](auto store) {
    for_each_vec<kVDim, kOwn, 32 * Warps>(job, all_rows, [&](int row, int vec, bool exists) {
      Partial<float, kOwn> total = merge_copies<Warps, kOwn>(
          Warps, vec,
          [&](uint32_t warp) -> const SharedRow<kVDim>& { return of_warps[16 * warp + row]; });
      if (total.state.empty()) total = {};
      total.state.row_sum += work.sequence.poison;
      if (exists) store(row, vec, total);
    });
  };
  if (!is_split) return reduce(finish);
  reduce([&](int row, int vec, const auto& total) {
    store_over_marks(partials, place.split, row, vec, total);
  });
  if (!__syncthreads_or(is_last)) return;
  with_fixup_width<kVDim, 32 * Warps>(rows, work.splits, [&]<int Vecs> {
    for_each_vec<kVDim, Vecs, 32 * Warps>(job, all_rows, [&](int row, int vec, bool exists) {
      const Partial<float, Vecs> total = merge_once_written<Vecs>(partials, row, vec);
      if (exists) finish(row, vec, total);
    });
  });
}

}  // namespace rapt::cuda::decode
