// The Hopper prefill's producer warpgroup: a warp that takes work and loads Q, and one each for K,
// V, and the mask or the guard of FP8 scores.
#pragma once

#include "cuda/scheduler/counter.cuh"
#include "cuda/scheduler/static_scheduler.cuh"
#include "cuda/sm90/prefill/fp8_guard.cuh"

namespace rapt::cuda::sm90 {

template <KernelTraits D>
RAPT_DEVICE void load_queries(const Arguments& arguments, Shared<D>& shared, uint32_t at,
                              const core::WorkTile& work) {
  using Tile = typename Shared<D>::Queries::Tile;
  shared.queries.await_free(at);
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

// Drops the hidden tiles at the top of an item's keys. Returns what kind of item is left.
template <bool General>
RAPT_DEVICE ItemKind trim(const Job& job, Item& item) {
  const KeyWalk<General> walk(job, item.work);
  const int top = walk.below(job, item.work.key_tiles.end);
  __syncwarp();
  if (General && lane_id() == 0) item.work.key_tiles.end = top + 1;
  return warp_uniform(walk.holds(top)) ? ItemKind::attends : ItemKind::sees_nothing;
}

// The sequence is copied first, which keeps it out of the producer's few registers.
RAPT_DEVICE void find_work(const Job& job, uint32_t number, core::WorkTile& work) {
  const core::Run& run = job.schedule.run_of(&core::Counts::work_tiles, number);
  work.sequence = run.sequence;
  ptx::keep_order();
  core::place_work<uint32_t>(job.problem, job.tiling, run, number, work);
  job.schedule.poison_if_bad_pages(work.sequence);
}

// A block's first item is its own number. It draws each later one only when it is about to need it:
// drawing early would hand long items to blocks that are still busy.
template <bool General, KernelTraits D>
RAPT_DEVICE void take_work(const Arguments& arguments, Shared<D>& shared) {
  const Job& job = arguments.job;
  await_plan(job);
  const auto total = warp_uniform(static_cast<uint32_t>(job.items()));
  uint32_t query_at = 0;
  for (uint32_t at = 0, number = blockIdx.x;; ++at) {
    shared.item_ring.await_free(at);
    Item& item = shared.item(at);
    ItemKind kind = ItemKind::end;
    if (number < total) {
      if (lane_id() == 0) find_work(job, number, item.work);
      __syncwarp();
      ptx::pdl_wait();
      kind = trim<General>(job, item);
    }
    if (lane_id() == 0) {
      item.kind = kind;
      shared.item_ring.full(at).arrive();
    }
    __syncwarp();
    if (kind == ItemKind::end) return;
    if (kind == ItemKind::attends && !shared.widens_queries(job.problem))
      load_queries(arguments, shared, query_at++, item.work);
    __syncwarp();
    number = total;
    if (total <= gridDim.x) continue;
    const Counter drawn(job.counters, 0, total);
    if (at == 0 && lane_id() == 0) drawn.join();
    __syncwarp();
    shared.item_wanted.wait(at % 2);
    if (lane_id() == 0) number = gridDim.x + drawn.take();
    number = warp_uniform(number);
  }
}

// TMA cannot leave rows out. That is harmless where they are only hidden scores, or lie past the
// tensor; but 0 times a stray NaN in V is NaN, and a page out of reach must not be read.
template <bool IsKeys, int Keys>
RAPT_DEVICE bool fits_boxes(const Arguments& arguments, const core::Sequence& sequence, int tile) {
  const core::Tokens& keys = arguments.job.problem.keys;
  if (IsKeys && keys.storage != core::Storage::paged) return true;
  const bool ends_with_tensor =
      keys.storage == core::Storage::dense && sequence.keys.end == keys.capacity;
  return arguments.box_keys > 0 && tile * Keys >= sequence.keys.begin &&
         (sequence.keys.end - tile * Keys >= Keys || ends_with_tensor);
}

// `claim` waits for the buffer. The page table is read before that, off the critical path.
template <int Lanes, class Tile, class Claim>
RAPT_DEVICE void load_boxes(const Arguments& arguments, const CUtensorMap& map, Tile to,
                            ptx::Barrier& landed, const core::WorkTile& work, int tile,
                            Claim claim) {
  const int row = lane_id() * arguments.box_keys;
  core::KeyPlace place;
  if (row < Tile::kRows)
    place = core::find_key(arguments.job.problem, work.sequence, tile * Tile::kRows + row);
  claim();
  if (lane_id() < Lanes) landed.arrive_expecting(Tile::kBytes / Lanes);
  __syncwarp();
  if (row >= Tile::kRows) return;
#pragma unroll
  for (int box = 0; box < Tile::kBoxes; ++box)
    ptx::load_box(to.address + box * Tile::kBoxBytes + row * Tile::kSpan, map, landed,
                  Tile::kBoxColumns * box, work.kv_head, static_cast<int>(place.token),
                  place.outer);
}

// Lists where each row of a tile is, or null for one that must not be read. There is no branch
// between the rows, so that all their page-table reads are in flight together.
template <int ElementBytes, int Keys>
RAPT_DEVICE void list_rows(const char* (&rows)[Keys], const core::Problem& problem,
                           const core::View& view, const core::WorkTile& work, int tile) {
  constexpr int kEach = (Keys + 31) / 32;
  const core::Range readable = work.sequence.keys;
  const int lane = ptx::unhoisted_thread() % 32;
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

template <bool General, KernelTraits D>
RAPT_DEVICE void write_note(const Job& job, Shared<D>& shared, uint32_t at,
                            const core::WorkTile& work, const KeyWalk<General>& walk, int tile,
                            bool last) {
  const TileNeeds needs = walk.needs(job, shared.loading.clear, tile);
  TileNote& note = shared.note(at);
  note.step = Step::of(tile, Stowing::at<D.keys>(at - shared.loading.first_at, last), needs, last);
  if (needs.edge) note.corner = work.sequence.corner(work.queries.begin, tile * D.keys);
}

template <bool IsKeys, bool General, KernelTraits D>
RAPT_DEVICE void load_work(const Arguments& arguments, Shared<D>& shared, uint32_t& at,
                           const core::WorkTile& work) {
  const Job& job = arguments.job;
  auto& ring = shared.template landing<IsKeys>();
  const KeyWalk<General> walk(job, work);
  if (IsKeys && lane_id() == 0) shared.loading = {clear_tiles<D.keys>(job, work), at};
  // Copied rows need a fence once they have landed. The next tile's rows are found meanwhile.
  bool copying = false;
  const auto end_copying = [&] {
    if (!copying) return;
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane_id() < Shared<D>::kLandingLanes) ring.full(at - 1).arrive();
    copying = false;
  };
  for (int tile = work.key_tiles.end - 1; walk.holds(tile); ++at) {
    const int next = walk.below(job, tile);
    const bool nears_end =
        !walk.holds(next - 1) && (walk.holds(tile - 1) || tile == work.key_tiles.end - 1);
    if (IsKeys && nears_end && lane_id() == 0) shared.item_wanted.arrive();
    const auto claim = [&] {
      end_copying();
      if (IsKeys && lane_id() == 0)
        write_note(job, shared, at, work, walk, tile, !walk.holds(next));
      ring.await_free(at);
    };
    const auto to = ring.tile(at);
    if (fits_boxes<IsKeys, D.keys>(arguments, work.sequence, tile)) {
      load_boxes<Shared<D>::kLandingLanes>(arguments, IsKeys ? arguments.k : arguments.v, to,
                                           ring.full(at), work, tile, claim);
    } else {
      auto& rows = shared.row_lists[IsKeys];
      list_rows<to.kElementBytes>(rows, job.problem, IsKeys ? job.problem.k : job.problem.v, work,
                                  tile);
      claim();
      to.copy_listed(rows, IsKeys ? job.problem.qk_dim : job.problem.v_dim);
      copying = true;
    }
    __syncwarp();
    tile = next;
  }
  end_copying();
}

template <KernelTraits D>
RAPT_DEVICE void load_mask(const Arguments& arguments, Shared<D>& shared, uint32_t& at,
                           const core::WorkTile& work) {
  using Tile = typename Shared<D>::Masks::Tile;
  const Job& job = arguments.job;
  static_assert(D.mask_stages == 0 || D.keys <= 128, "booleans must fit one box");
  const KeyWalk<true> walk(job, work);
  const int boxes = job.problem.mask.element == core::Element::boolean ? 1 : Tile::kBoxes;
  for (int tile = work.key_tiles.end - 1; walk.holds(tile); tile = walk.below(job, tile)) {
    if (!walk.needs(job, {}, tile).mask) continue;
    shared.masks.await_free(at);
    if (lane_id() == 0) {
      ptx::Barrier& landed = shared.masks.full(at);
      landed.arrive_expecting(job.tiling.rows() * 128 * boxes);
      for (int box = 0; box < boxes; ++box)
        ptx::load_box(shared.masks.tile(at).address + box * Tile::kBoxBytes, arguments.mask, landed,
                      tile * D.keys + 64 * box, work.first_head, work.queries.begin,
                      work.sequence.index);
    }
    __syncwarp();
    ++at;
  }
}

template <bool General, KernelTraits D>
RAPT_DEVICE void produce(const Arguments& arguments, Shared<D>& shared, int warp) {
  uint32_t at = 0;
  if (warp == 0) {
    take_work<General>(arguments, shared);
  } else if (warp == 1) {
    shared.for_each_item([&](const core::WorkTile& work, bool attends) {
      if (attends)
        load_work<true, General>(arguments, shared, at, work);
      else if (lane_id() == 0)
        shared.item_wanted.arrive();
    });
  } else if (warp == 2) {
    shared.for_each_item([&](const core::WorkTile& work, bool attends) {
      if (attends) load_work<false, General>(arguments, shared, at, work);
    });
  } else if constexpr (D.fp8_scores()) {
    guard_narrow_sums(arguments, shared);
  } else if (D.mask_stages > 0 && arguments.stages_mask) {
    shared.for_each_item([&](const core::WorkTile& work, bool attends) {
      if (attends) load_mask(arguments, shared, at, work);
    });
  }
}

}  // namespace rapt::cuda::sm90
