// The Hopper prefill's producer warpgroup. Warp 0 runs the tile scheduler and loads Q, warp 1 loads
// K, and warp 2 loads V. Warp 3 loads the mask, or runs the FP8 guard.
#pragma once

#include "cuda/runtime/tensor_map.hpp"
#include "cuda/scheduler/persistent_scheduler.cuh"
#include "cuda/sm90/prefill/fp8_guard.cuh"
#include "cuda/sm90/prefill/planning.cuh"
#include "cuda/sm90/prefill/requantized.cuh"
#include "cuda/sm90/prefill/staged_epilogue.cuh"

namespace rapt::cuda::sm90 {

template <KernelTraits Traits>
RAPT_DEVICE void load_queries(const Arguments& arguments, SharedStorage<Traits>& shared,
                              uint32_t at, const core::WorkTile& work) {
  using Tile = typename SharedStorage<Traits>::Queries::Tile;
  shared.queries.producer_acquire(at);
  if (lane_id() != 0) return;
  const bool packed = arguments.job.problem.queries.storage == core::Storage::packed;
  const int token = static_cast<int>(work.sequence.first_query_row) + work.queries.begin;
  ptx::Barrier& landed = shared.queries.full(at);
  landed.arrive_expecting(arguments.job.tiling.rows() * Tile::kSpan * Tile::kBoxes);
#pragma unroll
  for (int box = 0; box < Tile::kBoxes; ++box)
    ptx::load_box(shared.queries.tile(at).address + box * Tile::kBoxBytes, arguments.q, landed,
                  Tile::kBoxColumns * box, work.first_head, token,
                  packed ? 0 : work.sequence.index);
}

// What may hide key tiles. The producer is compiled for each, since its every instruction counts
// where work tiles are short.
enum class Hiding { band, mask, lists_or_ranges };

template <Hiding H, int Keys>
RAPT_DEVICE auto walk_of(const Job& job, const core::WorkTile& work, const Reach& reach) {
  if constexpr (H == Hiding::lists_or_ranges)
    return ListWalk<Keys, true>(job, work, reach);
  else
    return KeyWalk<H == Hiding::mask>(job, work);
}

// Drops the hidden key tiles at the end of a work tile. Returns whether any are left.
template <Hiding H, int Keys>
RAPT_DEVICE WorkKind trim(const Job& job, core::WorkTile& work, Reach& reach) {
  constexpr bool kSparse = H == Hiding::lists_or_ranges;
  if constexpr (kSparse) {
    const Reach found = find_reach(job, work);
    if (lane_id() == 0) reach = found;
    __syncwarp();
  }
  const auto walk = walk_of<H, Keys>(job, work, reach);
  const int last_shown = walk.below(job, (kSparse ? reach.key_tiles : work.key_tiles).end);
  __syncwarp();
  if (H != Hiding::band && lane_id() == 0) work.key_tiles.end = last_shown + 1;
  return warp_uniform(walk.holds(last_shown)) ? WorkKind::attends : WorkKind::sees_nothing;
}

// Hands the work tiles to the other warps, and loads the Q of each.
template <Hiding H, KernelTraits Traits>
RAPT_DEVICE void schedule_work(const Arguments& arguments, SharedStorage<Traits>& shared) {
  const Job& job = arguments.job;
  const bool plans = shared.plans(arguments);
  DynamicPersistentScheduler scheduler(job, plans);
  uint32_t query_at = 0;
  for (uint32_t at = 0, index = scheduler.first();;) {
    shared.work_pipeline.producer_acquire(at);
    WorkSlot& work_slot = shared.work_slot(at);
    WorkKind kind = WorkKind::end;
    if (index < scheduler.end()) {
      // While the plan is made, a work tile of a dummy run brings this code into the cache.
      const bool rehearses = plans && scheduler.end() == scheduler.kUnknown;
      if (lane_id() == 0) {
        const core::Run* run = nullptr;
        if (plans)
          run = rehearses ? &job.schedule.uniform.full_waves
                          : &find_own_run(arguments, shared, at, index);
        get_work<Traits.keys, H == Hiding::lists_or_ranges>(job, rehearses ? 0 : index,
                                                            work_slot.work, run);
      }
      __syncwarp();
      if (rehearses) {
        shared.planned.wait(0);
        scheduler.set_end(shared.plan.work_tiles);
        continue;
      }
      ptx::pdl_wait();
      if constexpr (H == Hiding::lists_or_ranges) at = hint::no_hoist(at);
      kind = trim<H, Traits.keys>(job, work_slot.work, shared.reaches[at % kWorkSlots]);
      if (skips<Traits>(arguments, work_slot.work)) kind = WorkKind::sees_nothing;
    }
    if (lane_id() == 0) {
      const int rows = work_slot.work.queries.size() * job.tiling.heads;
#pragma unroll
      for (int consumer = 0; consumer < Traits.consumers; ++consumer) {
        const bool idle =
            kind == WorkKind::attends && consumer > 0 && rows <= kConsumerRows * consumer;
        work_slot.kinds[consumer] = idle ? WorkKind::idle : kind;
      }
      if (Traits.tuned_for_steps)
        work_slot.reads_keys_once =
            kind == WorkKind::attends && reads_keys_once(job, work_slot.work.sequence);
      if (Traits.stages_out)
        work_slot.stages_rows =
            kind == WorkKind::attends && can_stage_rows(arguments, work_slot.work);
      shared.work_pipeline.full(at).arrive();
    }
    __syncwarp();
    if (kind == WorkKind::end) return;
    if (kind == WorkKind::attends) prefetch_query_scales<Traits>(arguments, work_slot.work);
    if (kind == WorkKind::attends && !shared.dequantizes_queries(job.problem))
      load_queries(arguments, shared, query_at++, work_slot.work);
    __syncwarp();
    if (plans && arguments.checks_pages)
      shared.plan.template check_pages<Traits.keys>(job, work_slot.work);
    __syncwarp();
    index = scheduler.next(at, [&shared, at] { shared.next_work_wanted.wait(at % 2); });
    ++at;
  }
}

// Loads a tile with TMA. `claim` waits for the stage. The page table is read before that, off the
// critical path.
template <int Lanes, bool ForSteps, class Tile, class Claim>
RAPT_DEVICE void load_boxes(const Arguments& arguments, const CUtensorMap& map, Tile to,
                            ptx::Barrier& landed, const core::WorkTile& work, int tile,
                            Claim claim) {
  const int row = lane_id() * arguments.box_keys;
  const int key = tile * Tile::kRows + row;
  // A page out of reach must not be read. One outside the pool reads as zeros.
  core::KeyPlace place{-1};
  if (row < Tile::kRows && (!ForSteps || (key < work.sequence.keys.end &&
                                          key + arguments.box_keys > work.sequence.keys.begin)))
    place = core::find_key(arguments.job.problem, work.sequence, key);
  claim();
  if (lane_id() < Lanes) landed.arrive_expecting(Tile::kBytes / Lanes);
  __syncwarp();
  if (row >= Tile::kRows) return;
  const auto load = [&](auto... hints) {
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box)
      ptx::load_box(to.address + box * Tile::kBoxBytes + row * Tile::kSpan, map, landed,
                    Tile::kBoxColumns * box, work.kv_head, static_cast<int>(place.token),
                    place.outer, hints...);
  };
  // Keys that are read once must not push those that are read again out of the L2.
  if (ForSteps && slot_of(work).reads_keys_once)
    load(ptx::l2_policy(true), false);
  else
    load();
}

// Waits for the tile, and clears its stray rows. Those of boxes out of reach are zeros already.
template <class Tile>
RAPT_DEVICE void clear_stray_values(StrayValues& stray, Tile tile, int box_keys) {
  constexpr int kLanesInRow = Tile::kSpan / 16;
  stray.landed.wait(stray.tiles % 2);
  const int lane = hint::no_hoist_thread() % 32;
  const auto clear = [&](int begin, int end) {
#pragma unroll 1
    for (int chunk = begin * kLanesInRow + lane; chunk < end * kLanesInRow; chunk += 32) {
#pragma unroll
      for (int box = 0; box < Tile::kBoxes; ++box)
        ptx::store_shared(tile.address + box * Tile::kBoxBytes + 16 * chunk, {});
    }
  };
  clear(max(stray.begin - box_keys, 0), stray.begin);
  clear(stray.end, min(stray.end + box_keys, Tile::kRows));
  __syncwarp();
  if (lane == 0) ++stray.tiles;
}

// Lists where each row of a tile is, or null for one that must not be read. There is no branch
// between the rows, so that all their page-table reads are in flight together.
template <int ElementBytes, int Keys>
RAPT_DEVICE void list_rows(const char* (&rows)[Keys], const core::Problem& problem,
                           const core::View& view, const core::WorkTile& work, int tile) {
  constexpr int kEach = (Keys + 31) / 32;
  const core::Range readable = work.sequence.keys;
  const int lane = hint::no_hoist_thread() % 32;
  const auto list = [&]<int Count>(int first_row) {
    core::KeyPlace places[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int key =
          core::clamp(tile * Keys + first_row + 32 * i, readable.begin, readable.end - 1);
      places[i] = core::find_key(problem, work.sequence, key);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int row = first_row + 32 * i;
      const char* address =
          row_address<ElementBytes>(view, core::key_offset(view, places[i], work.kv_head));
      if (row < Keys) rows[row] = readable.contains(tile * Keys + row) ? address : nullptr;
    }
  };
  if (problem.keys.storage == core::Storage::paged && !problem.pages.entries.wide) {
    list.template operator()<kEach>(lane);
  } else {
#pragma unroll 1
    for (int row = lane; row < Keys; row += 32) list.template operator()<1>(row);
  }
  __syncwarp();
}

template <bool HasModifiers, KernelTraits Traits>
RAPT_DEVICE void write_metadata(const Job& job, SharedStorage<Traits>& shared, uint32_t at,
                                const core::WorkTile& work, const KeyWalk<HasModifiers>& walk,
                                int tile, bool last) {
  const TileNeeds needs = walk.needs(job, shared.loading.interior, tile);
  StageMetadata& metadata = shared.metadata(at);
  metadata.flags = StageFlags::of(
      tile, AccumFlush::at<Traits.keys>(at - shared.loading.first_at, last), needs, last);
  if (needs.edge) metadata.corner = work.sequence.corner(work.queries.begin, tile * Traits.keys);
}

template <bool IsKeys, Hiding H, KernelTraits Traits>
RAPT_DEVICE void load_keys_or_values(const Arguments& arguments, SharedStorage<Traits>& shared,
                                     uint32_t& at, const core::WorkTile& work) {
  const Job& job = arguments.job;
  auto& pipeline = shared.template landing<IsKeys>();
  const auto walk = walk_of<H, Traits.keys>(job, work, shared.reach_of(work));
  if (IsKeys && lane_id() == 0)
    shared.loading = {H == Hiding::lists_or_ranges
                          ? tiling_with<Traits.keys>(job).tiles_within(shared.reach_of(work).by_all)
                          : interior_tiles<Traits.keys>(job, work),
                      at};
  // Stray rows of K give only hidden scores. In V, 0 times a stray NaN is NaN.
  const bool clears =
      !IsKeys && Traits.tuned_for_steps && !Traits.converts() && arguments.box_keys > 0;
  // Rows that this warp copies or clears need a fence once the tile has landed. The next tile's
  // rows are found meanwhile.
  bool copying = false;
  const auto hand_over = [&] {
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane_id() < SharedStorage<Traits>::kLandingLanes) pipeline.full(at - 1).arrive();
  };
  const auto end_copying = [&] {
    if (!copying) return;
    if (clears)
      clear_stray_values(shared.stray_values, pipeline.tile(at - 1), arguments.box_keys);
    else
      ptx::cp_async_wait<0>();
    hand_over();
    copying = false;
  };
  for (int tile = work.key_tiles.end - 1; walk.holds(tile); ++at) {
    const int next = walk.below(job, tile);
    // Shortly before the last tile, let the scheduler draw the next work tile.
    const bool nears_end =
        !walk.holds(next - 1) && (walk.holds(tile - 1) || tile == work.key_tiles.end - 1);
    if (IsKeys && nears_end && lane_id() == 0) shared.next_work_wanted.arrive();
    tile = walk.key_tile(job, tile);
    if constexpr (H == Hiding::lists_or_ranges) tile = warp_uniform(tile);
    const auto claim = [&] {
      if (IsKeys && lane_id() == 0)
        write_metadata(job, shared, at, work, walk, tile, !walk.holds(next));
      pipeline.producer_acquire(at);
    };

    // Load with TMA where it can serve the tile, and otherwise with cp.async.
    const auto to = pipeline.tile(at);
    const bool is_whole =
        (IsKeys && (Traits.tuned_for_steps || job.problem.keys.storage != core::Storage::paged)) ||
        is_whole_tile<Traits.keys>(job.problem.keys, work.sequence, tile);
    if (arguments.box_keys > 0 && (is_whole || clears)) {
      load_boxes<SharedStorage<Traits>::kLandingLanes, Traits.tuned_for_steps>(
          arguments, IsKeys ? arguments.k : arguments.v, to,
          is_whole ? pipeline.full(at) : shared.stray_values.landed, work, tile,
          [&] { end_copying(), claim(); });
      if (!is_whole && lane_id() == 0) {
        const core::Range readable = work.sequence.keys;
        shared.stray_values.begin =
            core::clamp(readable.begin - tile * Traits.keys, 0, Traits.keys);
        shared.stray_values.end = core::clamp(readable.end - tile * Traits.keys, 0, Traits.keys);
      }
      copying = !is_whole;
    } else {
      auto& rows = shared.row_lists[IsKeys];
      list_rows<to.kElementBytes>(rows, job.problem, IsKeys ? job.problem.k : job.problem.v, work,
                                  tile);
      // A stage that has been released already shows that the reads are the bound. This tile's
      // then start before the last one's have landed.
      if (!Traits.tuned_for_steps || !warp_uniform(pipeline.was_released(at))) end_copying();
      claim();
      to.copy_listed(rows, IsKeys ? job.problem.qk_dim : job.problem.v_dim);
      ptx::cp_async_commit();
      if (Traits.tuned_for_steps && copying) {
        ptx::cp_async_wait<1>();
        hand_over();
      }
      copying = true;
    }
    __syncwarp();
    tile = next;
  }
  end_copying();
}

template <Hiding H, KernelTraits Traits>
RAPT_DEVICE void load_mask(const Arguments& arguments, SharedStorage<Traits>& shared, uint32_t& at,
                           const core::WorkTile& work) {
  using Tile = typename SharedStorage<Traits>::Masks::Tile;
  const Job& job = arguments.job;
  static_assert(Traits.mask_stages == 0 || Traits.keys <= 128, "booleans must fit one box");
  const auto walk = walk_of<H, Traits.keys>(job, work, shared.reach_of(work));
  const int boxes = job.problem.mask.element == core::Element::boolean ? 1 : Tile::kBoxes;
  for (int step = work.key_tiles.end - 1; walk.holds(step); step = walk.below(job, step)) {
    const int tile = walk.key_tile(job, step);
    if (!walk.needs(job, {}, tile).mask) continue;
    shared.masks.producer_acquire(at);
    if (lane_id() == 0) {
      ptx::Barrier& landed = shared.masks.full(at);
      landed.arrive_expecting(job.tiling.rows() * 128 * boxes);
      for (int box = 0; box < boxes; ++box)
        ptx::load_box(shared.masks.tile(at).address + box * Tile::kBoxBytes, arguments.mask, landed,
                      tile * Traits.keys + 64 * box, work.first_head, work.queries.begin,
                      work.sequence.index);
    }
    __syncwarp();
    ++at;
  }
}

template <Hiding H, KernelTraits Traits>
RAPT_DEVICE void produce(const Arguments& arguments, SharedStorage<Traits>& shared, int warp) {
  uint32_t at = 0;
  if (warp == 0) {
    schedule_work<H>(arguments, shared);
  } else if (warp == 1) {
    shared.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
      if (attends)
        load_keys_or_values<true, H>(arguments, shared, at, work);
      else if (lane_id() == 0)
        shared.next_work_wanted.arrive();
    });
  } else if (warp == 2) {
    shared.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
      if (attends) load_keys_or_values<false, H>(arguments, shared, at, work);
    });
  } else if constexpr (Traits.fp8_qk()) {
    guard_work_tiles(arguments, shared);
  } else if (Traits.mask_stages > 0 && arguments.stages_mask) {
    shared.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
      if (attends) load_mask<H>(arguments, shared, at, work);
    });
  }
}

}  // namespace rapt::cuda::sm90
