// The rows of one item of work, as prefill and decode both see them.
#pragma once

#include "cpu/tile/mask.hpp"
#include "cpu/tile/results.hpp"

namespace rapt::cpu {

// Takes up to `size` keys off the front of `keys`.
RAPT_SHARED Range take_block(Range& keys, int32_t size) {
  const int32_t begin = keys.begin;
  keys.begin += lesser(keys.size(), size);
  return {begin, keys.begin};
}

template <class S>
class Tile {
  using Real = typename S::Real;

 public:
  const Job& job;
  const core::Problem& problem;
  const core::Work& work;
  int32_t rows;  // of valid queries; padding follows them
  core::RowScorer<Real>* scorers;
  RowAddress* query_rows;

  Tile(const Job& of_job, const core::Work& of_work, Arena& arena)
      : job(of_job),
        problem(*job.problem),
        work(of_work),
        rows(overlap(work.queries, {0, work.sequence.queries}).size() * job.tiling.heads),
        scorers(arena.take<core::RowScorer<Real>>(job.tile_rows)),
        query_rows(arena.take<RowAddress>(job.tile_rows)),
        zeros_(arena.take<Real>(problem.v_dim + S::kLanes)),
        totals_(arena.take<std::byte>(problem.keys.capacity > kSegmentKeys
                                          ? job.tile_rows *
                                                static_cast<int64_t>(Partial<S>::bytes(problem))
                                          : 0)) {}

  // Calls attend(keys), which must deliver every valid row, for runs of the item's keys.
  template <class Attend>
  void run(const Attend& attend) {
    for (int32_t row = 0; row < rows; ++row) {
      scorers[row] = core::RowScorer<Real>(problem, work.sequence, head_of(row), query_of(row));
      query_rows[row] = address_of(
          problem.q, core::query_offset(problem.q, work.sequence, head_of(row), query_of(row)));
    }
    Range keys = overlap(work.sequence.seen_by_any(work.queries),
                         {first_key_of(work.key_tiles.begin), first_key_of(work.key_tiles.end)});
    for (last_segment_ = rows == 0; !last_segment_; first_segment_ = false) {
      last_segment_ = keys.size() <= kSegmentKeys;
      attend(take_block(keys, kSegmentKeys));
    }
    for (int32_t row = rows; row < work.queries.size() * job.tiling.heads; ++row)
      write_row<S>(problem, work.sequence, head_of(row), query_of(row), {}, zeros_);
  }

  // Takes a row's weight and weighted values, which fill whole vectors and may be overwritten.
  void deliver(int32_t row, core::RowWeight<Real> weight, Real* values) const {
    if (!first_segment_ || !last_segment_) {
      const Partial<S> total(problem, totals_, row);
      first_segment_ ? total.set(weight, values) : total.add(weight, values);
      if (!last_segment_) return;
      weight = total.weight();
      values = total.values();
    }
    if (work.parts > 1) {
      Partial<S>(problem, job.partials, work.first_partial + row).set(weight, values);
    } else {
      write_row<S>(problem, work.sequence, head_of(row), query_of(row), weight, values);
    }
  }

  [[nodiscard]] Range queries_of(Range some_rows) const {
    return {query_of(some_rows.begin), query_of(some_rows.end - 1) + 1};
  }

  // Those of `keys` that some of the rows see, as far as a range can tell.
  [[nodiscard]] LiveKeys live_keys(Range some_rows, Range keys) const {
    return survey_mask<S>(problem.mask, scorers + some_rows.begin, some_rows.size(),
                          overlap(keys, work.sequence.seen_by_any(queries_of(some_rows))));
  }

 private:
  // Longer runs are summed in segments, or float32 rounding would grow with the length.
  static constexpr int32_t kSegmentKeys = 1 << 16;

  [[nodiscard]] int32_t head_of(int32_t row) const {
    return work.first_head + row % job.tiling.heads;
  }
  [[nodiscard]] int32_t query_of(int32_t row) const {
    return work.queries.begin + row / job.tiling.heads;
  }
  static int32_t first_key_of(int64_t key_tile) {
    return static_cast<int32_t>(lesser<int64_t>(key_tile * kTileKeys, core::kMaxTokens));
  }

  Real* zeros_;
  std::byte* totals_;
  bool first_segment_ = true;
  bool last_segment_ = true;
};

}  // namespace rapt::cpu
