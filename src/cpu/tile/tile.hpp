// The rows of one item of work, as prefill and decode both see them.
#pragma once

#include "cpu/tile/mask.hpp"
#include "cpu/tile/quantized_rows.hpp"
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
  int32_t kv_heads;  // above 1 only in decode
  int32_t rows;      // of valid queries, by KV head, then query, then head
  core::RowScorer<Real>* scorers;

  Tile(const Job& of_job, const core::Work& of_work, Arena& arena)
      : job(of_job),
        problem(*job.problem),
        work(of_work),
        kv_heads(ceil_div(job.tiling.heads, problem.group())),
        rows(overlap(work.queries, {0, work.sequence.queries}).size() * job.tiling.heads),
        scorers(arena.take<core::RowScorer<Real>>(job.tile_rows)),
        query_rows_(arena.take<RowAddress>(job.tile_rows)),
        query_scales_(arena.take<int64_t>(core::is_quantized(problem.q) ? job.tile_rows : 0)),
        names_(arena.take<RowName>(job.tile_rows)),
        zeros_(arena.take<Real>(problem.v_dim)) {}

  template <class Code>
  [[nodiscard]] size_t scratch_bytes(Arena arena) const {
    take_totals<Code>(arena);
    const Code code(*this, arena);
    return arena.used;
  }

  // Does the item with Code, whose attend(keys) must deliver every valid row. Long runs of keys are
  // summed a segment at a time, or float32 rounding would grow with the length.
  template <class Code>
  void run(Arena arena) {
    totals_ = take_totals<Code>(arena);
    Code code(*this, arena);
    const Range valid = overlap(work.queries, {0, work.sequence.queries});
    describe_rows(valid);
    Range keys = overlap(work.sequence.seen_by_any(work.queries),
                         {first_key_of(work.key_tiles.begin), first_key_of(work.key_tiles.end)});
    for (last_segment_ = rows == 0; !last_segment_; first_segment_ = false) {
      last_segment_ = keys.size() <= Code::kSegmentKeys;
      code.attend(take_block(keys, Code::kSegmentKeys));
    }
    for (int32_t query = valid.begin + valid.size(); query < work.queries.end; ++query)
      for (int32_t head = 0; head < job.tiling.heads; ++head)
        write_row<S>(problem, work.sequence, work.first_head + head, query, {}, zeros_);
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
    const auto [head, query] = names_[row];
    if (work.parts > 1) {
      const int32_t slot = (query - work.queries.begin) * job.tiling.heads + head - work.first_head;
      Partial<S>(problem, job.partials, work.first_partial + slot).set(weight, values);
    } else {
      write_row<S>(problem, work.sequence, head, query, weight, values);
    }
  }

  // Copies some rows' queries to scratch rows `stride` apart, as operands of q.k.
  RAPT_SHARED void stage_queries(int32_t first, int32_t count, Real* to, int64_t stride) const {
    const RowCopy<S> copy{problem.q, query_rows_ + first, count, problem.qk_dim, to, stride};
    if (core::is_quantized(problem.q))
      return Dequantizer<S>::widen(copy, problem.q, query_scales_ + first);
    copy.as_operands();
  }

  [[nodiscard]] RowAddress query_row(int32_t row) const { return query_rows_[row]; }

  [[nodiscard]] RowAddress out_row(int32_t row) const {
    const auto [head, query] = names_[row];
    return address_of(problem.out, core::query_offset(problem.out, work.sequence, head, query));
  }

  [[nodiscard]] Range queries_of(Range some_rows) const {
    return {names_[some_rows.begin].query, names_[some_rows.end - 1].query + 1};
  }

  // Those of `keys` that some of the rows see, as far as a range can tell.
  [[nodiscard]] LiveKeys live_keys(Range some_rows, Range keys) const {
    return survey_mask<S>(problem.mask, scorers + some_rows.begin, some_rows.size(),
                          overlap(keys, work.sequence.seen_by_any(queries_of(some_rows))));
  }

 private:
  struct RowName {
    int32_t head;
    int32_t query;
  };

  // Room for the sums of earlier segments, if Code can need it.
  template <class Code>
  std::byte* take_totals(Arena& arena) const {
    const int64_t rows_carried = problem.keys.capacity > Code::kSegmentKeys ? job.tile_rows : 0;
    return arena.take<std::byte>(rows_carried * static_cast<int64_t>(Partial<S>::bytes(problem)));
  }

  void describe_rows(Range queries) {
    const int32_t sharing = job.tiling.heads / kv_heads;
    int32_t row = 0;
    for (int32_t first = work.first_head; row < rows; first += sharing) {
      for (int32_t query = queries.begin; query < queries.end; ++query) {
        for (int32_t head = first; head < first + sharing; ++head, ++row) {
          names_[row] = {head, query};
          scorers[row] = core::RowScorer<Real>(problem, work.sequence, head, query);
          query_rows_[row] =
              address_of(problem.q, core::query_offset(problem.q, work.sequence, head, query));
          if (core::is_quantized(problem.q))
            query_scales_[row] = core::query_scale_offset(problem.q, work.sequence, head, query);
        }
      }
    }
  }

  static int32_t first_key_of(int64_t key_tile) {
    return static_cast<int32_t>(lesser<int64_t>(key_tile * kTileKeys, core::kMaxTokens));
  }

  RowAddress* query_rows_;
  int64_t* query_scales_;
  RowName* names_;
  Real* zeros_;
  std::byte* totals_ = nullptr;
  bool first_segment_ = true;
  bool last_segment_ = true;
};

}  // namespace rapt::cpu
