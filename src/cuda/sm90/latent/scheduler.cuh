// The latent kernel's scheduler warp. It finds the CTA's work tiles and walks their keys, a few
// tiles ahead of the other warps, so that they never wait for a length, a list or a page table.
#pragma once

#include "cuda/ptx/gather.cuh"
#include "cuda/scheduler/page_check.cuh"
#include "cuda/scheduler/persistent_scheduler.cuh"
#include "cuda/sm90/latent/shared_storage.cuh"

namespace rapt::cuda::sm90::latent {

template <class C>
class Scheduler {
 public:
  RAPT_DEVICE Scheduler(const Arguments& arguments, SharedStorage<C>& shared)
      : arguments_(arguments), job_(arguments.job), shared_(shared) {}

  // Under stream-K, `has_stretch` says whether the cursor has been set.
  RAPT_DEVICE void run(bool has_stretch) {
    for (uint32_t at = 0;; ++at) {
      shared_.works.producer_acquire(at);
      WorkRange& range = shared_.works[at];
      const uint32_t index = arguments_.schedules_itself() ? 0 : draw(at);
      if (lane_id() == 0) {
        range.work.splits = 0;
        if (!arguments_.schedules_itself()) {
          if (index < job_.work_tiles()) get_work<kBoxSize, true>(job_, index, range.work);
        } else if (has_stretch) {
          take_range(range);
        }
        shared_.works.full(at).arrive();
      }
      __syncwarp();
      if (warp_uniform(range.work.splits) == 0) break;
      walk(range.work, static_cast<int16_t>(at % 2));
    }
    push({Load::Kind::end}, {});
  }

 private:
  static RAPT_DEVICE Reach& reach() { return in_shared_memory<Reach>(); }

  RAPT_DEVICE uint32_t draw(uint32_t at) {
    const DynamicPersistentScheduler scheduler(job_, arguments_.cluster_bits);
    if (at == 0) return scheduler.first();
    DrawnTiles& drawing = in_shared_memory<DrawnTiles>();
    if (arguments_.rank() == 1) {
      if (lane_id() == 0) drawing.full(0).arrive_expecting(sizeof drawing[0]);
      drawing.consumer_wait(at - 1);
      const uint32_t index = warp_uniform(drawing[0]);
      // The false dependency keeps the release behind the read.
      drawing.empty(0).arrive_in_cta(index & hint::hidden_zero(), lane_id() == 0);
      return index;
    }
    const uint32_t index = scheduler.next(at - 1, [] {});
    if (arguments_.cluster_bits > 0) {
      drawing.producer_acquire(at - 1);
      if (lane_id() == 0) drawing.full(0).send_to_cta(1, drawing[0], index);
    }
    return index;
  }

  // By one lane, in shared memory, since the warp has few registers.
  RAPT_DEVICE void take_range(WorkRange& range) {
    Cursor& cursor = in_shared_memory<Cursor>();
    if (cursor.done()) return;
    const core::Tiling tiling = tiling_with<kBoxSize, true>(job_);
    CtaGroups groups = arguments_.groups;
    groups.cluster_bits = 0;
    cursor.seek(job_.problem, tiling, groups);
    hint::memory_fence();
    range.work.sequence = cursor.sequence;
    hint::memory_fence();
    cursor.take(job_.problem, tiling, groups, arguments_.cluster(), range);
    hint::memory_fence();
    if (range.work.splits > 1 && arguments_.rank() == 0)
      arguments_.fixup_list[2 * arguments_.cluster() + (range.split == 0)] = range;
  }

  // Q comes first, and its boxes that stay in shared memory are the last to become free.
  RAPT_DEVICE void walk(core::WorkTile& work, int16_t slot) {
    if (!work.key_tiles.empty()) {
      push({Load::Kind::register_queries, slot}, {});
      const Reach found = find_reach(job_, work);
      if (lane_id() == 0) reach() = found;
      __syncwarp();
      job_.scattered ? walk_scattered(slot) : walk_in_order(work, slot);
    }
    if (arguments_.schedules_itself() && __any_sync(kWholeWarp, has_bad_page_elsewhere(work)) &&
        lane_id() == 0)
      atomicExch(&work.sequence.poison, NAN);
    push(Step{Step::kEnds});
  }

  // Calls visit(tile), which returns the next tile, until none is left.
  template <class Visit>
  RAPT_DEVICE void for_each_tile(int tile, int16_t slot, Visit visit) {
    const int begin = reach().key_tiles.begin;
    bool asked = C::kSharedQBoxes == 0;
#pragma unroll 1
    while (tile >= begin || !asked) {
      if (tile >= begin) tile = visit(tile);
      if (!asked) push({Load::Kind::shared_queries, slot}, {});
      asked = true;
    }
  }

  RAPT_DEVICE void walk_in_order(const core::WorkTile& work, int16_t slot) {
    const ListWalk<kBoxSize, C::kHasModifiers> walk(job_, work, reach());
    const core::Range interior = tiling_with<kBoxSize>(job_).tiles_within(reach().by_all);
    for_each_tile(walk.below(job_, reach().key_tiles.end), slot, [&](int tile) {
      const int key_tile = walk.key_tile(job_, tile);
      const TileNeeds needs = walk.needs(job_, interior, key_tile);
      const bool by_tma = arguments_.box_keys > 0 &&
                          is_whole_tile<kBoxSize>(job_.problem.keys, work.sequence, key_tile);
      push(Step{needs.edge * Step::kEdge | needs.mask * Step::kMask | !by_tma * Step::kGathered,
                uint32_t(key_tile) * kBoxSize});
      push({by_tma ? Load::Kind::keys_by_tma : Load::Kind::keys, slot, key_tile}, {});
      return walk.below(job_, tile);
    });
  }

  // Tiles that name no key are left out.
  RAPT_DEVICE void walk_scattered(int16_t slot) {
    const auto key_in = [&](int tile, int half) {
      return core::listed_key(job_.problem.lists, reach().list,
                              tile * kBoxSize + 32 * half + lane_id(), reach().by_any);
    };
    for_each_tile(reach().key_tiles.end - 1, slot, [&](int tile) {
      prefetch_list(tile - 2);
      const int2 keys{key_in(tile, 0), key_in(tile, 1)};
      const uint64_t named = __ballot_sync(kWholeWarp, keys.x != core::kNoKey) |
                             uint64_t{__ballot_sync(kWholeWarp, keys.y != core::kNoKey)} << 32;
      if (named == 0) return tile - 1;
      const bool edge =
          C::kHasModifiers &&
          __any_sync(kWholeWarp, reach().is_edge(job_, keys.x) || reach().is_edge(job_, keys.y));
      push(Step{edge * Step::kEdge | Step::kGathered | (~named != 0) * Step::kGaps,
                uint32_t(tile) * kBoxSize, named});
      push({Load::Kind::keys, slot, tile}, keys);
      return tile - 1;
    });
  }

  // A bad entry makes its whole sequence NaN. The loaders of most output tiles' splits meet every
  // entry between them. With lists, only the entries that they reach count.
  RAPT_DEVICE bool has_bad_page_elsewhere(const core::WorkTile& work) const {
    const core::Problem& problem = job_.problem;
    if (problem.keys.storage != core::Storage::paged || problem.lists) return false;
    const core::Range seen = work.sequence.seen_by_any(work.queries);
    if (!problem.mask && !problem.ranges && work.queries.end <= work.sequence.queries &&
        seen.size() == work.sequence.keys.size())
      return false;
    return finds_bad_page<32, 4>(problem.pages, work.sequence, 0, 1);
  }

  RAPT_DEVICE void prefetch_list(int tile) const {
    const core::KeyLists& lists = job_.problem.lists;
    const int64_t entry = reach().list + (tile * kBoxSize + 2 * lane_id()) * lists.entries.stride;
    if (tile >= 0 && lists.keys == 1)
      ptx::prefetch_to_l1(static_cast<const char*>(lists.entries.data) +
                          entry * (lists.entries.wide ? 8 : 4));
  }

  RAPT_DEVICE void push(Step step) {
    shared_.steps.producer_acquire(step_at_);
    __syncwarp();
    if (lane_id() == 0) {
      shared_.steps[step_at_] = step;
      shared_.steps.full(step_at_).arrive();
    }
    __syncwarp();
    ++step_at_;
  }

  RAPT_DEVICE void push(Load::Header header, int2 keys) {
    shared_.loads.producer_acquire(load_at_);
    Load& load = shared_.loads[load_at_];
    if (lane_id() == 0) load.header = header;
    load.keys[lane_id()] = keys.x, load.keys[lane_id() + 32] = keys.y;
    shared_.loads.full(load_at_++).arrive();
    __syncwarp();
  }

  const Arguments& arguments_;
  const Job& job_;
  SharedStorage<C>& shared_;
  uint32_t step_at_ = 0;
  uint32_t load_at_ = 0;
};

}  // namespace rapt::cuda::sm90::latent
