// The latent kernel's producer warpgroup: three warps load boxes, and one schedules the work tiles.
#pragma once

#include "cuda/collective/key_walk.cuh"
#include "cuda/scheduler/static_scheduler.cuh"
#include "cuda/sm90/latent/config.cuh"

namespace rapt::cuda::sm90::latent {

// Copies a box of some rows by cp.async. The lane has the addresses of rows `lane` and 32 more,
// which are null for rows of zeros.
RAPT_DEVICE void gather_box(Box to, const char* low_row, const char* high_row, int column,
                            int dim) {
  const auto from = [column](const char* row) {
    return row != nullptr ? row + 2 * column : nullptr;
  };
  to.copy_rows<32, 4>(0, from(low_row), dim - column);
  to.copy_rows<32, 4>(32, from(high_row), dim - column);
}

// This CTA's rows of Q.
struct QueryRows {
  const char* low;
  const char* high;

  RAPT_DEVICE QueryRows(const Arguments& arguments, const core::WorkTile& work)
      : low(query_row(arguments.job, work, arguments.first_row() + lane_id())),
        high(query_row(arguments.job, work, arguments.first_row() + lane_id() + 32)) {}

  RAPT_DEVICE void gather(const Arguments& arguments, int box, Box to) const {
    gather_box(to, low, high, box * kBoxSize, arguments.job.problem.qk_dim);
  }
};

// Each stage of the pipeline belongs to one loader warp, so that none can lap another.
template <class C>
class Loader {
 public:
  RAPT_DEVICE Loader(const Arguments& arguments, SharedStorage<C>& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  RAPT_DEVICE void load(const core::WorkTile& work) {
    const KeyWalk<C::kHasModifiers> walk(arguments_.job, work);
    int tile = walk.below(arguments_.job, work.key_tiles.end);
    if (!walk.holds(tile)) return;
    const QueryRows queries(arguments_, work);
    for_own_boxes(C::kRegisterQBoxes, [&](int box, Box to, ptx::Barrier& full) {
      queries.gather(arguments_, box, to);
      full.arrive_after_copies();
    });
    for (; walk.holds(tile); tile = walk.below(arguments_.job, tile))
      arguments_.fits_tma(work.sequence, tile) ? copy_tile(work, tile) : gather_tile(work, tile);
  }

 private:
  template <class Fill>
  RAPT_DEVICE void for_own_boxes(int count, Fill fill) {
#pragma unroll 1
    for (int box = 0; box < count; ++box, at_ = at_ + 1) {
      if (at_.stage % kLoaderWarps != warp_) continue;
      shared_.empty[at_.stage].wait(at_.phase ^ 1);
      fill(box, shared_.box(at_), shared_.full[at_.stage]);
      __syncwarp();
    }
  }

  // The CTAs of a cluster take turns to read a box, and write it to both.
  RAPT_DEVICE void copy_tile(const core::WorkTile& work, int tile) {
    const int row = lane_id() * arguments_.box_keys;
    core::KeyPlace place;
    if (row < kBoxSize)
      place = core::find_key(arguments_.job.problem, work.sequence, tile * kBoxSize + row);
    for_own_boxes(arguments_.tile_boxes<C>(), [&](int box, Box to, ptx::Barrier& full) {
      lane_id() == 0 ? full.arrive_expecting(Box::kBytes) : full.arrive();
      __syncwarp();
      if (row >= kBoxSize || (at_.stage & arguments_.cluster_bits) != arguments_.rank()) return;
      const bool of_k = box < C::kQkBoxes;
      const CUtensorMap& map = of_k ? arguments_.k : arguments_.v;
      const int column = kBoxSize * (of_k ? box : box - C::kQkBoxes);
      const uint32_t address = to.address + row * Box::kSpan;
      const auto token = static_cast<int>(place.token);
      if (arguments_.cluster_bits == 0)
        ptx::load_box(address, map, full, column, work.kv_head, token, place.outer);
      else
        ptx::load_box_for_pair(address, map, full, column, work.kv_head, token, place.outer);
    });
  }

  RAPT_DEVICE void gather_tile(const core::WorkTile& work, int tile) {
    const core::Problem& problem = arguments_.job.problem;
    const auto gather = [&](const core::View& view, int dim, int boxes) {
      const uint32_t key = tile * kBoxSize + lane_id();
      const char* low = KeyRow(arguments_.job, work, key).in(view, work);
      const char* high = KeyRow(arguments_.job, work, key + 32).in(view, work);
      for_own_boxes(boxes, [&](int box, Box to, ptx::Barrier& full) {
        gather_box(to, low, high, box * kBoxSize, dim);
        full.arrive_after_copies();
      });
    };
    gather(problem.k, problem.qk_dim, C::kQkBoxes);
    if (!arguments_.v_inside_k) gather(problem.v, problem.v_dim, C::kVBoxes);
  }

  const Arguments& arguments_;
  SharedStorage<C>& shared_;
  const uint32_t warp_;
  typename SharedStorage<C>::Position at_;
};

// Work tiles are numbered longest first, and dealt to the clusters forwards and backwards in turn.
// This warp also loads the part of Q that stays in shared memory.
template <class C>
RAPT_DEVICE void schedule_work(const Arguments& arguments, SharedStorage<C>& shared) {
  constexpr int kSlots = SharedStorage<C>::kWorkSlots;
  const Job& job = arguments.job;
  const uint32_t clusters = gridDim.x >> arguments.cluster_bits;
  const uint32_t own = blockIdx.x >> arguments.cluster_bits;
  uint32_t q_phase = 0;
  for (uint32_t count = 0;; ++count) {
    const uint32_t number = count * clusters + (count % 2 == 0 ? own : clusters - 1 - own);
    const bool ends = number >= job.work_tiles();
    core::WorkTile& work = shared.works[count % kSlots];
    shared.work_empty[count % kSlots].wait(count / kSlots % 2 ^ 1);
    if (lane_id() == 0) {
      if (ends) {
        work.splits = 0;
      } else {
        get_work(job, number, work);
      }
      shared.work_full[count % kSlots].arrive();
    }
    __syncwarp();
    if (ends) return;
    const KeyWalk<C::kHasModifiers> walk(job, work);
    if (C::kSharedQBoxes == 0 || !walk.holds(walk.below(job, work.key_tiles.end))) continue;
    const QueryRows queries(arguments, work);
    shared.q_empty.wait(q_phase ^= 1);
#pragma unroll 1
    for (int box = 0; box < C::kSharedQBoxes; ++box)
      queries.gather(arguments, C::kRegisterQBoxes + box, shared.q_box(box));
    shared.q_full.arrive_after_copies();
  }
}

}  // namespace rapt::cuda::sm90::latent
