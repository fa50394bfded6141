// What a CTA of a persistent attention kernel knows of a plan that it has made itself, with
// cta_planner.cuh.
#pragma once

#include "cuda/job.hpp"
#include "cuda/scheduler/page_check.cuh"

namespace rapt::cuda {

// Whether one query tile holds all the rows that read a KV head of the sequence.
RAPT_DEVICE bool reads_keys_once(const Job& job, const core::Sequence& sequence) {
  return sequence.queries <= job.tiling.tokens && job.tiling.head_groups == job.problem.kv_heads;
}

// In shared memory.
struct OwnPlan {
  int32_t runs = 0;
  uint32_t work_tiles = 0;
  uint32_t compute_bound = 0;     // so many work tiles lie before the memory-bound ones
  int32_t checked_sequence = -1;  // the last whose pages were all found to be good

  // Two memory-bound work tiles are drawn for each compute-bound one, while both kinds last. Two
  // thirds of the multiprocessors can read at the memory's speed, so the arithmetic is then free.
  RAPT_DEVICE uint32_t index_of(uint32_t draw) const {
    const uint32_t triples = min(compute_bound, (work_tiles - compute_bound) / 2);
    if (draw < 3 * triples) return draw % 3 == 2 ? draw / 3 : compute_bound + draw - draw / 3;
    return draw - 2 * triples < compute_bound ? draw - 2 * triples : draw;
  }

  // A whole warp calls this. It poisons an untrimmed work tile if its sequence has a bad page.
  // Splits divide the entries among them, since a NaN in one reaches the whole row.
  template <int Keys>
  RAPT_DEVICE void check_pages(const Job& job, core::WorkTile& work) {
    core::Sequence& sequence = work.sequence;
    if (checked_sequence == sequence.index) return;
    core::Range keys = sequence.keys;
    // Only one split writes the rows of padding.
    const bool divided = work.splits > 1 && work.queries.end <= sequence.queries;
    if (divided) {
      const core::Range all =
          tiling_with<Keys>(job).tiles_touching(sequence.seen_by_any(work.queries));
      if (work.key_tiles.begin > all.begin) keys.begin = work.key_tiles.begin * Keys;
      if (work.key_tiles.end < all.end) keys.end = work.key_tiles.end * Keys;
    }
    const core::PageTable& table = job.problem.pages;
    const bool bad = __any_sync(
        kWholeWarp, finds_bad_page<32, 2>(table, sequence.index, core::pages_holding(table, keys)));
    __syncwarp();  // a vote does not order the lanes' reads before these writes
    if (lane_id() != 0) return;
    if (bad)
      sequence.poison = NAN;
    else if (!divided)
      checked_sequence = sequence.index;
  }
};

}  // namespace rapt::cuda
