// The SM100 prefill's three loading warps. K's also runs the tile scheduler, since it is the one
// that is furthest ahead. Key tiles are walked from last to first.
#pragma once

#include "cuda/runtime/tensor_map.hpp"
#include "cuda/scheduler/persistent_scheduler.cuh"
#include "cuda/sm100/prefill/block_scales.cuh"

namespace rapt::cuda::sm100 {

// Hands the lane's scales to the matmuls.
RAPT_DEVICE void publish_scales(chip::Barrier& full) {
  chip::fence_proxy_async();
  full.arrive();
}

template <class Config>
RAPT_DEVICE void load_queries(const Arguments& arguments, SharedStorage<Config>& shared) {
  const bool packed = arguments.job.problem.queries.storage == core::Storage::packed;
  const int box_bytes = arguments.half_rows() * Config::kQkSpan;
  HalfBits parities;
  shared.for_each_work_slot([&](const WorkSlot& slot) {
    const core::WorkTile& work = slot.work;
#pragma unroll 1
    for (int half = 0; half < slot.halves; ++half) {
      shared.queries.acquire({static_cast<uint32_t>(half), parities[half]});
      parities.flip(half);
      chip::Barrier& full = shared.queries.full[half];
      if (lane_id() == 0) {
        const uint32_t to = shared.tile(arguments.queries, half, Config::kQkBoxBytes);
        const int token = static_cast<int>(work.sequence.first_query_row) + work.queries.begin +
                          half * arguments.half_tokens;
        full.arrive_expecting(box_bytes * arguments.queries.boxes);
#pragma unroll 1
        for (int box = 0; box < arguments.queries.boxes; ++box)
          chip::load_box(to + box * Config::kQkBoxBytes, arguments.q, full, box_bytes,
                         box * Config::kQkSpan / Config::kElementBytes, work.first_head, token,
                         packed ? 0 : work.sequence.index);
      }
      __syncwarp();
      if constexpr (Config::kScaled) {
        gather_query_scales(shared.scales.q[half], arguments, work, half);
        publish_scales(full);
      }
    }
  });
}

// Loads a tile of K or V, with a lane for each page's part of it. The page table is read before
// the wait for the stage.
template <class Config, int Span>
RAPT_DEVICE void load_tile(const Arguments& arguments, const CUtensorMap& map, uint32_t to,
                           int boxes, Pipeline<kMostStages>& pipeline, Cursor at,
                           chip::Barrier& landed, const core::WorkTile& work, int first_key) {
  const int row = lane_id() * arguments.box_keys;
  const int key = first_key + min(row, kKeys);
  // A page out of reach must not be read. One outside the pool reads as zeros.
  core::KeyPlace place{-1};
  if (row < kKeys && key < work.sequence.keys.end &&
      key + arguments.box_keys > work.sequence.keys.begin)
    place = core::find_key(arguments.job.problem, work.sequence, key);
  pipeline.acquire(at);
  if (lane_id() == 0) landed.arrive_expecting(boxes * kKeys * Span);
  __syncwarp();
  if (row < kKeys) {
#pragma unroll 1
    for (int box = 0; box < boxes; ++box)
      chip::load_box(to + (box * kKeys + row) * Span, map, landed, arguments.box_keys * Span,
                     box * Span / Config::kElementBytes, work.kv_head,
                     static_cast<int>(place.token), place.outer);
  }
  __syncwarp();
}

// 0 times a stray NaN in V is NaN. Stray rows of K give only hidden scores.
template <class Config>
RAPT_DEVICE void clear_stray_values(uint32_t tile, int boxes, core::Range readable) {
  constexpr int kRowChunks = Config::kVSpan / 16;
#pragma unroll 4
  for (int chunk = lane_id(); chunk < boxes * kKeys * kRowChunks; chunk += 32)
    if (!readable.contains(chunk / kRowChunks % kKeys)) ptx::store_shared(tile + 16 * chunk, {});
}

template <class Config>
RAPT_DEVICE void load_values(const Arguments& arguments, SharedStorage<Config>& shared) {
  const core::Problem& problem = arguments.job.problem;
  const int boxes = arguments.values.boxes;
  Cursor at;
  uint32_t edge_parity = 0;
  shared.for_each_work_slot([&](const WorkSlot& slot) {
    if (slot.halves == 0) return;
    const core::WorkTile& work = slot.work;
#pragma unroll 1
    for (int tile = work.key_tiles.end - 1; tile >= work.key_tiles.begin; --tile) {
      const uint32_t to = shared.tile(arguments.values, at.stage, Config::kVBoxBytes);
      const int first_key = tile * kKeys;
      const bool is_whole = is_whole_tile<kKeys>(problem.keys, work.sequence, tile);
      chip::Barrier& full = shared.values.full[at.stage];
      load_tile<Config, Config::kVSpan>(arguments, arguments.v, to, boxes, shared.values, at,
                                        is_whole ? full : shared.edge_values_landed, work,
                                        first_key);
      if constexpr (Config::kScaled)
        gather_value_scales(shared.scales.v[at.stage], problem, work, first_key);
      if (!is_whole) {
        const core::Range readable = work.sequence.keys;
        shared.edge_values_landed.wait(edge_parity);
        edge_parity ^= 1;
        clear_stray_values<Config>(to, boxes,
                                   {readable.begin - first_key, readable.end - first_key});
        if constexpr (!Config::kScaled) chip::fence_proxy_async();
        __syncwarp();
        if (lane_id() == 0) full.arrive();  // in TMA's place
        __syncwarp();
      }
      if constexpr (Config::kScaled) publish_scales(full);
      at.advance(arguments.values.count);
    }
  });
}

// Each step of a block-scaled PV must be one stored block of V, but a packed sequence starts
// anywhere. So its keys are counted from the start of its first block. The work tile keeps the keys
// that it had, and may then take one more key tile.
RAPT_DEVICE void align_to_value_blocks(const Job& job, core::WorkTile& work) {
  core::Sequence& sequence = work.sequence;
  const int shift = static_cast<int>(sequence.first_key_row) % core::kScaleBlock;
  if (shift == 0 || work.key_tiles.empty()) return;
  const core::Range own =
      core::intersect(sequence.keys, {work.key_tiles.begin * kKeys, work.key_tiles.end * kKeys});
  const auto shifted = [shift](int32_t key) { return min(key, core::kMaxTokens - shift) + shift; };
  sequence.first_key_row -= shift;
  sequence.keys = {own.begin + shift, own.end + shift};
  sequence.band_begin = shifted(sequence.band_begin);
  sequence.band_end = shifted(sequence.band_end);
  work.key_tiles = tiling_with<kKeys>(job).tiles_touching(sequence.seen_by_any(work.queries));
}

template <class Config>
RAPT_DEVICE void fill_slot(const Arguments& arguments, uint32_t index, WorkSlot& slot) {
  const Job& job = arguments.job;
  core::WorkTile& work = slot.work;
  get_work<kKeys, false>(job, index, work);
  if (Config::kScaled && job.problem.v.scaling == core::Scaling::blocks_of_tokens)
    align_to_value_blocks(job, work);
  if (!work.key_tiles.empty())
    slot.halves = live_queries(work).size() > arguments.half_tokens ? 2 : 1;
}

template <class Config>
RAPT_DEVICE void schedule_and_load_keys(const Arguments& arguments, SharedStorage<Config>& shared) {
  const DynamicPersistentScheduler scheduler(arguments.job, 0);
  Cursor at;
  Cursor slot_at;
  for (uint32_t index = scheduler.first(), draws = 0;; index = scheduler.next(draws++, [] {})) {
    const bool ends = index >= scheduler.end();
    WorkSlot& slot = shared.work_slots[slot_at.stage];
    shared.work_pipeline.acquire(slot_at);
    if (lane_id() == 0) {
      slot.halves = 0;
      slot.ends = ends;
      if (!ends) fill_slot<Config>(arguments, index, slot);
      shared.work_pipeline.full[slot_at.stage].arrive();
    }
    __syncwarp();
    if (ends) return;
    slot_at.advance(kWorkSlots);

    const core::WorkTile& work = slot.work;
#pragma unroll 1
    for (int tile = work.key_tiles.end - 1; tile >= work.key_tiles.begin; --tile) {
      chip::Barrier& full = shared.keys.full[at.stage];
      load_tile<Config, Config::kQkSpan>(
          arguments, arguments.k, shared.tile(arguments.keys, at.stage, Config::kQkBoxBytes),
          arguments.keys.boxes, shared.keys, at, full, work, tile * kKeys);
      if constexpr (Config::kScaled) {
        gather_key_scales(shared.scales.k[at.stage], arguments, work, tile * kKeys);
        publish_scales(full);
      }
      at.advance(arguments.keys.count);
    }
    __syncwarp();
  }
}

}  // namespace rapt::cuda::sm100
