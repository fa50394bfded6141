// The rows of one item of work, as prefill and decode both see them.
#pragma once

#include "cpu/kernels/mask.hpp"
#include "cpu/kernels/quantized_rows.hpp"
#include "cpu/kernels/results.hpp"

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
  const core::WorkTile& work;
  int32_t kv_heads;                // above 1 only in decode
  int32_t rows;                    // of valid queries, by KV head, then query, then head
  core::RowScorer<Real>* scorers;  // filled only under a mask or ALiBi
  // These fill whole vectors: spare lanes repeat the last row.
  RowAddress* query_rows;
  RowAddress* out_rows;

  Tile(const Job& of_job, const core::WorkTile& of_work, Arena& arena)
      : job(of_job),
        problem(*job.problem),
        work(of_work),
        kv_heads(ceil_div(job.tiling.heads, problem.group())),
        rows(overlap(work.queries, {0, work.sequence.queries}).size() * job.tiling.heads),
        scorers(arena.take<core::RowScorer<Real>>(job.tile_rows)),
        query_rows(arena.take<RowAddress>(round_up(job.tile_rows, S::kLanes))),
        out_rows(arena.take<RowAddress>(round_up(job.tile_rows, S::kLanes))),
        query_scales_(arena.take<int64_t>(core::is_quantized(problem.q) ? job.tile_rows : 0)),
        names_(arena.take<RowName>(round_up(job.tile_rows, S::kLanes))),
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
  void deliver(int32_t row, core::SoftmaxState<Real> weight, Real* values) const {
    if (!first_segment_ || !last_segment_) {
      const Partial<S> total(problem, totals_, row);
      first_segment_ ? total.set(weight, values) : total.add(weight, values);
      if (!last_segment_) return;
      weight = total.weight();
      values = total.values();
    }
    const auto [head, query] = names_[row];
    if (work.splits > 1) {
      const int32_t slot = (query - work.queries.begin) * job.tiling.heads + head - work.first_head;
      Partial<S>(problem, job.partials, work.first_partial + slot).set(weight, values);
    } else {
      write_row<S>(problem, work.sequence, head, query, weight, values);
    }
  }

  // Whether what Code sums is all there is to a row, so that it may write the output itself.
  [[nodiscard]] bool sums_are_whole() const {
    return first_segment_ && last_segment_ && work.splits == 1;
  }

  // For a row that Code writes itself.
  RAPT_SHARED Real settle(int32_t row, core::SoftmaxState<Real> weight) const {
    return settle_row<S>(problem, work.sequence, names_[row].head, names_[row].query, weight);
  }

  // Copies some rows' queries to scratch rows `stride` apart, as operands of q.k.
  RAPT_SHARED void stage_queries(int32_t first, int32_t count, Real* to, int64_t stride) const {
    const RowCopy<S> copy{problem.q, query_rows + first, count, problem.qk_dim, to, stride};
    if (core::is_quantized(problem.q))
      return Dequantizer<S>::widen(copy, problem.q, query_scales_ + first);
    copy.as_operands();
  }

  [[nodiscard]] int32_t query_of(int32_t row) const { return names_[row].query; }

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

  // Where a tensor's rows lie, in so few numbers that they stay in registers.
  struct RowPlaces {
    RowAddress first;
    int64_t head_bytes;
    int64_t query_bytes;

    RAPT_SHARED RowPlaces(const core::View& view, const core::Sequence& sequence)
        : first(address_of(view, core::query_offset(view, sequence, 0, 0))),
          head_bytes(view.head_stride * core::bytes_of(view.element)),
          query_bytes(view.token_stride * core::bytes_of(view.element)) {}

    [[nodiscard]] RAPT_SHARED RowAddress at(RowName name) const {
      return first + (name.head * head_bytes + name.query * query_bytes);
    }
  };

  // Room for the sums of earlier segments, if Code can need it.
  template <class Code>
  std::byte* take_totals(Arena& arena) const {
    const int64_t rows_carried = problem.keys.capacity > Code::kSegmentKeys ? job.tile_rows : 0;
    return arena.take<std::byte>(rows_carried * static_cast<int64_t>(Partial<S>::bytes(problem)));
  }

  [[gnu::noinline]] void describe_rows(Range queries) {
    const int32_t sharing = job.tiling.heads / kv_heads;
    const RowPlaces q(problem.q, work.sequence);
    const RowPlaces out(problem.out, work.sequence);
    RowName name{work.first_head, queries.begin};
    int32_t end_head = name.head + sharing;
    for (int32_t row = 0, count = rows, padded = round_up(rows, S::kLanes); row < padded; ++row) {
      names_[row] = name;
      query_rows[row] = q.at(name);
      out_rows[row] = out.at(name);
      if (row + 1 >= count || ++name.head < end_head) continue;
      if (++name.query == queries.end) name.query = queries.begin, end_head += sharing;
      name.head = end_head - sharing;
    }
    for (int32_t row = 0; row < rows && (problem.mask || problem.alibi_slopes); ++row)
      scorers[row] = {problem, work.sequence, names_[row].head, names_[row].query};
    for (int32_t row = 0; row < rows && core::is_quantized(problem.q); ++row)
      query_scales_[row] =
          core::query_scale_offset(problem.q, work.sequence, names_[row].head, names_[row].query);
  }

  static int32_t first_key_of(int64_t key_tile) {
    return static_cast<int32_t>(lesser<int64_t>(key_tile * kTileKeys, core::kMaxTokens));
  }

  int64_t* query_scales_;
  RowName* names_;
  Real* zeros_;
  std::byte* totals_ = nullptr;
  bool first_segment_ = true;
  bool last_segment_ = true;
};

}  // namespace rapt::cpu
