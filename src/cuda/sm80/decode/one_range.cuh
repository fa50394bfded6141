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
  bool stores_plainly = false;  // rows are only normalised, into aligned 16-bit vectors
};

// A CTA's sequence, and its place among the CTA groups of that sequence.
struct GroupPlace {
  uint32_t sequence;
  uint2 keys;  // as load_halves gives them
  uint32_t split;
  uint32_t groups;
};

RAPT_DEVICE uint2 load_key_length(const core::Problem& problem, uint32_t sequence) {
  return load_halves<uint32_t>(problem.keys.lens, sequence, problem.keys.capacity);
}

// Each sequence has one group, and the rest go by the keys. The whole warp calls this.
RAPT_DEVICE GroupPlace find_proportional_place(const OneRangeJob& decode, uint32_t group) {
  const core::Problem& problem = decode.job.problem;
  const uint32_t batch = problem.batch;
  const uint32_t lane = lane_id();
  const uint32_t keys = narrowed(load_key_length(problem, min(lane, batch - 1)));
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
  return {sequence,
          {__shfl_sync(kWholeWarp, keys, sequence), 0},
          __shfl_sync(kWholeWarp, group - first_group, sequence),
          __shfl_sync(kWholeWarp, end_group - first_group, sequence)};
}

// It waits for the earlier kernels.
RAPT_DEVICE GroupPlace find_place(const OneRangeJob& decode, uint32_t group) {
  const SmallDivisor each = decode.grid.groups_per_sequence;
  const uint32_t sequence = each.quotient(group);
  ptx::pdl_wait();
  if (decode.grid.proportional) return find_proportional_place(decode, group);
  return {sequence, load_key_length(decode.job.problem, sequence), group - sequence * each.value,
          each.value};
}

// All of a work tile that its keys have no part in.
RAPT_DEVICE core::WorkTile make_tile(const Job& job, uint32_t sequence, int32_t kv_head) {
  core::WorkTile work;
  work.sequence.index = static_cast<int32_t>(sequence);
  work.sequence.queries = work.queries.end = job.tiling.tokens;
  work.kv_head = kv_head;
  work.first_head = kv_head * job.tiling.heads;
  return work;
}

template <int Keys>
RAPT_DEVICE void add_keys(const Job& job, const GroupPlace& place, core::WorkTile& work) {
  const core::Problem& problem = job.problem;
  const uint32_t keys =
      narrowed(make_uint2(hint::no_hoist(place.keys.x), hint::no_hoist(place.keys.y)));
  const bool valid = keys <= static_cast<uint32_t>(problem.keys.capacity);
  const SimpleLengths lengths{0, static_cast<uint32_t>(job.tiling.tokens), valid ? keys : 0};
  work.sequence = lengths.as_served_sequence(problem, work.sequence.index);
  work.sequence.poison = valid ? 0 : NAN;
  const core::Range all = tiling_with<Keys>(job).tiles_touching(work.sequence.keys);
  const uint32_t blocks = all.end - all.begin;
  const uint32_t splits = blocks <= kMostUnsplitBlocks ? 1 : min(place.groups, blocks);
  work.splits = static_cast<int32_t>(splits);
  work.key_tiles = {all.begin + static_cast<int32_t>(share_of(blocks, place.split, splits)),
                    all.begin + static_cast<int32_t>(share_of(blocks, place.split + 1, splits))};
}

template <class V, int Warps>
__global__ __launch_bounds__(
    32 * Warps, one_range_warps(V::kVDim) /
                    Warps) void sm80_decode_one_range(const __grid_constant__ OneRangeJob decode) {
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
  core::WorkTile work = make_tile(job, place.sequence, blockIdx.x - group * kv_heads);
  Mainloop mainloop(job, work);
  // q can load while a length does. With no length to wait for, the keys go first.
  const bool queries_first{job.problem.keys.lens};
  if (queries_first) mainloop.load_queries();
  add_keys<Mainloop::kKeys>(job, place, work);
  if (place.split >= work.splits) return;
  mainloop.start(queries_first);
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
    if (!decode.stores_plainly) [[unlikely]]
      return store_finished(job, work.sequence, row.head, row.query, vec, total);
    store_halves(job,
                 job.problem.out.offset(place.sequence, uint32_t(row.head), uint32_t(row.query)),
                 vec, total, total.state.empty() ? 0 : core::normalize(total.state).factor);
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
