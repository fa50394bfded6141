// The short kernels' main loop, for one assignment.
#pragma once

#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/sm80/short/rows.cuh"

namespace rapt::cuda::shorts {

RAPT_DEVICE core::Range uniform_range(core::Range range) {
  return {warp_uniform(range.begin), warp_uniform(range.end)};
}

// Steps start on even keys, since a mask is read in pairs.
RAPT_DEVICE core::Range from_even(core::Range keys) { return {keys.begin & ~1, keys.end}; }

// In each pass, every warp takes 16 rows of one head group over all their keys. Keys that fit the
// buffer are loaded once for a head group, and if they fit twice, while the one before is computed.
// Otherwise each pass streams them through two stages.
template <class M>
RAPT_DEVICE void attend(const Arguments& arguments, const Assignment& assigned, uint32_t memory) {
  using C = typename M::Config;
  using Buffer = KeyBuffer<C>;
  constexpr int kTeamRows = kWarpRows * M::kTeamWarps;
  constexpr int kKeysBetweenFlushes = 1 << 14;
  constexpr uint32_t kTileBytes = QueryTile<C>::kBytes;
  const Job& job = arguments.job;
  const int warp = warp_uniform(hint::no_hoist_thread() / 32);
  const int pass_rows = blockDim.x / 32 * kWarpRows;
  const int tile_rows = warp_uniform(assigned.rows);
  const int live_rows = warp_uniform(assigned.live_rows);
  const uint32_t head_groups = warp_uniform(assigned.head_groups);
  const bool is_banded = warp_uniform(int{assigned.is_banded});
  const bool masks = C::kHasModifiers && warp_uniform(int{assigned.masks});
  const core::Range all_keys = uniform_range(assigned.keys);
  const int buffer_rows = (all_keys.end - from_even(all_keys).begin + kKeyStep - 1) & -kKeyStep;
  const bool streams = buffer_rows > arguments.buffer_keys;
  const bool fits_twice = 2 * buffer_rows <= arguments.buffer_keys;
  const int stage_keys = streams ? arguments.stage_keys : buffer_rows;
  const auto buffer = Buffer::of(arguments, memory);
  // With one tile of Q, a warp loads a pass's rows only when it starts on them.
  constexpr bool kHasOneTile = C::kMayMovePieces;
  const uint32_t warp_bytes =
      kHasOneTile ? max(buffer.key_boxes, buffer.value_boxes) * QueryTile<C>::kBoxBytes
                  : 2 * kTileBytes;
  const uint32_t query_tiles = buffer.end() + warp * warp_bytes;

  const auto load_queries = [&](uint32_t head_group, int first_row, uint32_t tile_offset) {
    if (first_row >= live_rows) return;
    const RowSteps steps = arguments.q_steps;
    for_each_chunk<C>(job, {query_tiles + tile_offset},
                      assigned.q + head_group * steps.head_group_bytes, steps, first_row, live_rows,
                      job.problem.qk_dim, [&](int box, uint32_t to, const char* from, bool wanted) {
                        if (buffer.has_keys(box)) ptx::copy_async(to, from, wanted);
                      });
  };
  const auto prefetch_queries = [&](uint32_t head_group, int first_row) {
    const uint32_t lane = hint::no_hoist_thread() % 32;
    prefetch_row(query_rows(arguments, assigned, head_group, first_row, live_rows)(lane / 2),
                 lane % 2, 2);
  };
  const auto wait_for_loads = [](bool with_keys) {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    if (!with_keys) return __syncwarp();
    M::fence_loads();
    __syncthreads();
  };

  uint32_t head_group = 0;
  uint32_t tile_offset = 0;
  int pass = 0;  // its first row
  int row = 0;   // where the keys start in the buffer
  // Copies of 2 bytes are waited for a few at a time, so they had better come from the L2.
  // Narrow rows gain nothing by that.
  const bool prefetches = C::kMayMovePieces && C::kDim > 64 && arguments.piece_bytes == 2;
  if (!kHasOneTile) load_queries(0, warp * kWarpRows, 0);
  if (prefetches) {
    prefetch_queries(0, warp * kWarpRows);
    prefetch_keys(arguments, assigned, 0);
  }
#pragma unroll 1
  for (;;) {
    const Rows rows{job, assigned, head_group, pass + warp * kWarpRows};
    const auto seen_by = [&](int first, int count) {
      if (!is_banded) [[likely]]
        return first < live_rows ? all_keys : core::Range{};
      const core::Range queries = Rows{job, assigned, 0, first}.queries(count);
      return uniform_range(seen_by_any(assigned.corner, queries));
    };

    // Wait for Q and the first keys, and start to load the next pass's Q.
    if (kHasOneTile) {
      __syncwarp();
      if (!moves_pieces<C>(arguments))
        load_queries(head_group, rows.first, 0);
      else if (rows.first < live_rows)
        load_pieces<C::kDim, kRowsInGroup<C::kDim>>(
            boxes_of<C>({query_tiles}, buffer.key_boxes), {0, kRowsInGroup<C::kDim>, kWarpRows},
            arguments.piece_bytes,
            query_rows(arguments, assigned, head_group, rows.first, live_rows));
    }
    const core::Range keys = from_even(streams ? seen_by(pass, pass_rows) : all_keys);
    const bool has_new_keys = streams || pass == 0;
    if (has_new_keys && (head_group == 0 || !fits_twice)) {
      if (head_group + pass > 0) __syncthreads();
      load_keys<false>(arguments, assigned, head_group,
                       {keys.begin, min(keys.begin + stage_keys, keys.end)}, buffer);
      row = 0;
    }
    wait_for_loads(has_new_keys);
    const QueryTile<C> tile{query_tiles + tile_offset};
    core::Range plain_keys = all_keys;
    if (is_banded) [[unlikely]]
      plain_keys = uniform_range(seen_by_all(assigned.corner, rows.queries(kWarpRows)));
    WarpRows<M> attention(tile, rows.first < live_rows, plain_keys, is_banded, masks);
    const bool ends_head_group = pass + pass_rows >= tile_rows;
    const uint32_t next_head_group = head_group + (ends_head_group ? 1 : 0);
    const int next_pass = ends_head_group ? 0 : pass + pass_rows;
    if (!kHasOneTile) tile_offset = kTileBytes - tile_offset;
    if (next_head_group < head_groups) {
      if (!kHasOneTile)
        load_queries(next_head_group, next_pass + warp * kWarpRows, tile_offset);
      else if (prefetches)
        prefetch_queries(next_head_group, next_pass + warp * kWarpRows);
      if (prefetches && ends_head_group) prefetch_keys(arguments, assigned, next_head_group);
    }

    // QK, softmax and PV, a stage at a time.
    const core::Range wanted = seen_by(rows.first & -kTeamRows, kTeamRows);
    const bool loads_ahead = fits_twice && pass == 0 && head_group + 1 < head_groups;
    TwoLevelAccumulator<C::kDim / 2> outer_accum;
    int flushed = keys.begin;
#pragma unroll 1
    for (int key = keys.begin;;) {
      const int next = key + stage_keys;
      const bool last = next >= keys.end;
      if (!last || loads_ahead) {
        const int first = last ? key : next;
        load_keys<true>(arguments, assigned, head_group + (last ? 1 : 0),
                        {first, min(first + stage_keys, keys.end)},
                        buffer.from_row(stage_keys - row));
      }
      const int skipped = max(wanted.begin - key, 0) & -kKeyStep;
      attention.attend(rows, {key + skipped, min(next, wanted.end)},
                       buffer.from_row(row + skipped));
      if (!streams) [[likely]]
        break;
      if (last ? flushed != keys.begin : next - flushed >= kKeysBetweenFlushes) [[unlikely]] {
        outer_accum.exchange({flushed != keys.begin, !last}, attention.o_accum, attention.softmax);
        flushed = next;
      }
      if (last) break;
      key = next, row = stage_keys - row;
      wait_for_loads(true);
    }

    if (rows.first < tile_rows) attention.store(arguments, rows, tile_rows, live_rows, buffer);
    if (next_head_group == head_groups) return;
    if (ends_head_group) row = stage_keys - row;
    head_group = next_head_group, pass = next_pass;
  }
}

}  // namespace rapt::cuda::shorts
