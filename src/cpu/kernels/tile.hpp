// The query rows of one work tile, and the prologue and epilogue that prefill and decode share.
#pragma once

#include "cpu/kernels/key_walk.hpp"
#include "cpu/kernels/quantized_rows.hpp"
#include "cpu/kernels/results.hpp"

namespace rapt::cpu {

// A tile's rows of q, or of qv.
template <class S>
struct QueryRows {
  const core::Operand& operand;
  int32_t dims;
  RowAddress* at;   // fills whole vectors: spare lanes repeat the last row
  int64_t* scales;  // each row's scale_offset, if the operand is quantised

  QueryRows(const core::Operand& of_operand, int32_t of_dims, int32_t rows, Arena& arena)
      : operand(of_operand),
        dims(of_dims),
        at(arena.take<RowAddress>(round_up(rows, S::kLanes))),
        scales(arena.take<int64_t>(core::is_quantized(operand) ? rows : 0)) {}

  // Copies some rows to scratch rows `stride` apart, as operands of the scores' product.
  RAPT_SHARED void stage(Range some, typename S::Real* to, int64_t stride) const {
    const RowCopy<S> copy{operand, at + some.begin, some.size(), dims, to, stride};
    if (core::is_quantized(operand))
      return Dequantizer<S>::dequantize(copy, operand, scales + some.begin);
    copy.as_operands();
  }
};

template <class S>
class Tile {
  using Real = typename S::Real;

 public:
  const Job& job;
  const core::Problem& problem;
  const core::WorkTile& work;
  int32_t kv_heads;                // above 1 only in decode
  int32_t rows;                    // of valid queries, by KV head, then query, then head
  core::RowScorer<Real>* scorers;  // not filled under kNoRowScorers
  QueryRows<S> q;
  QueryRows<S> qv;       // with no dims if the problem has none
  RowAddress* out_rows;  // fills whole vectors: spare lanes repeat the last row

  Tile(const Job& of_job, const core::WorkTile& of_work, Arena& arena)
      : job(of_job),
        problem(*job.problem),
        work(of_work),
        kv_heads(ceil_div(job.tiling.heads, problem.group())),
        rows(overlap(work.queries, {0, work.sequence.queries}).size() * job.tiling.heads),
        scorers(arena.take<core::RowScorer<Real>>(job.tile_rows)),
        q(problem.q, problem.qk_dim, job.tile_rows, arena),
        qv(problem.qv, qv_dims(problem), problem.has_qv() ? job.tile_rows : 0, arena),
        out_rows(arena.take<RowAddress>(round_up(job.tile_rows, S::kLanes))),
        names_(arena.take<RowName>(round_up(job.tile_rows, S::kLanes))),
        zeros_(arena.take<Real>(problem.v_dim)) {}

  template <class MainLoop>
  [[nodiscard]] size_t scratch_bytes(Arena arena) const {
    take_outer_accum<MainLoop>(arena);
    const MainLoop loop(*this, arena);
    return arena.used;
  }

  // Runs the work tile through a main loop, whose attend(walk) must call `store_result` for every
  // valid row. Long runs of keys get two-level accumulation: each chunk of keys has an O
  // accumulator of its own, which is then added to an outer one. So rounding error does not grow
  // with length.
  template <class MainLoop>
  void run(Arena arena) {
    outer_accum_ = take_outer_accum<MainLoop>(arena);
    MainLoop loop(*this, arena);
    const Range valid = overlap(work.queries, {0, work.sequence.queries});
    describe_rows(valid);
    const Range seen = rows > 0 ? seen_among({0, rows}, work.sequence.keys) : Range{};
    const int64_t list =
        problem.lists ? core::list_offset(problem.lists, work.sequence, work.kv_head, valid.begin)
                      : 0;
    Range keys = overlap(job.tiling.walked(seen),
                         {first_key_of(work.key_tiles.begin), first_key_of(work.key_tiles.end)});
    for (last_chunk_ = rows == 0; !last_chunk_; first_chunk_ = false) {
      last_chunk_ = keys.size() <= MainLoop::kChunkKeys;
      loop.attend({problem.lists, list, seen, take_block(keys, MainLoop::kChunkKeys)});
    }
    // Padding rows, past the sequence's last query, get zeros.
    for (int32_t query = valid.begin + valid.size(); query < work.queries.end; ++query)
      for (int32_t head = 0; head < job.tiling.heads; ++head)
        write_row<S>(problem, work.sequence, work.first_head + head, query, {}, zeros_);
  }

  // Takes a row's softmax state and its O accumulator, which fills whole vectors and may be
  // overwritten. They go to the outer accumulator, to a split's partial, or to the output.
  void store_result(int32_t row, core::SoftmaxState<Real> state, Real* o_accum) const {
    if (!first_chunk_ || !last_chunk_) {
      const Partial<S> outer(problem, outer_accum_, row);
      first_chunk_ ? outer.set(state, o_accum) : outer.add(state, o_accum);
      if (!last_chunk_) return;
      state = outer.state();
      o_accum = outer.o_accum();
    }
    const auto [head, query] = names_[row];
    if (work.splits > 1) {
      const int32_t index =
          (query - work.queries.begin) * job.tiling.heads + head - work.first_head;
      Partial<S>(problem, job.partials, work.first_partial + index).set(state, o_accum);
    } else {
      write_row<S>(problem, work.sequence, head, query, state, o_accum);
    }
  }

  // Whether the main loop sees all of a row's keys at once, so that it may write the output itself.
  [[nodiscard]] bool completes_rows() const {
    return first_chunk_ && last_chunk_ && work.splits == 1;
  }

  // As finish_and_store_lse, for a row that the main loop writes itself.
  RAPT_SHARED Real output_factor(int32_t row, core::SoftmaxState<Real> state) const {
    return finish_and_store_lse<S>(problem, work.sequence, names_[row].head, names_[row].query,
                                   state);
  }

  [[nodiscard]] int32_t query_of(int32_t row) const { return names_[row].query; }

  [[nodiscard]] Range queries_of(Range some_rows) const {
    return {names_[some_rows.begin].query, names_[some_rows.end - 1].query + 1};
  }

  // Those of `keys` that some of the rows see, as far as a range can tell.
  [[nodiscard]] LiveKeys live_keys(Range some_rows, Keys keys) const {
    if (keys.listed != nullptr) return {trim_listed(some_rows, keys), bool{problem.mask}};
    return scan_mask<S>(problem.mask, scorers + some_rows.begin, some_rows.size(),
                        seen_among(some_rows, keys));
  }

 private:
  // The least range that holds all of `keys` that some of the rows see, their mask and list aside.
  [[nodiscard]] RAPT_SHARED Range seen_among(Range some_rows, Range keys) const {
    keys = overlap(keys, work.sequence.seen_by_any(queries_of(some_rows)));
    if (!problem.ranges) return keys;
    Range seen;
    for (int32_t row = some_rows.begin; row < some_rows.end; ++row)
      seen = hull(seen, overlap(scorers[row].seen, keys));
    return seen;
  }

  [[nodiscard]] [[gnu::noinline]] Range trim_listed(Range some_rows, Keys keys) const {
    const Range seen = seen_among(some_rows, work.sequence.keys);
    while (!keys.empty() && !seen.contains(keys.listed[keys.begin])) ++keys.begin;
    while (!keys.empty() && !seen.contains(keys.listed[keys.end - 1])) --keys.end;
    return {keys.begin, keys.end};
  }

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

  // Room for the outer O accumulators, if the keys can be more than one chunk.
  template <class MainLoop>
  std::byte* take_outer_accum(Arena& arena) const {
    const int64_t most_keys = problem.lists ? job.tiling.listed_keys : problem.keys.capacity;
    const int64_t rows_carried = most_keys > MainLoop::kChunkKeys ? job.tile_rows : 0;
    return arena.take<std::byte>(rows_carried * static_cast<int64_t>(Partial<S>::bytes(problem)));
  }

  [[gnu::noinline]] void describe_rows(Range queries) {
    const int32_t sharing = job.tiling.heads / kv_heads;
    const RowPlaces queries_at(problem.q, work.sequence);
    const RowPlaces out(problem.out, work.sequence);
    RowName name{work.first_head, queries.begin};
    int32_t end_head = name.head + sharing;
    for (int32_t row = 0, count = rows, padded = round_up(rows, S::kLanes); row < padded; ++row) {
      names_[row] = name;
      q.at[row] = queries_at.at(name);
      out_rows[row] = out.at(name);
      if (row + 1 >= count || ++name.head < end_head) continue;
      if (++name.query == queries.end) name.query = queries.begin, end_head += sharing;
      name.head = end_head - sharing;
    }
    for (int32_t row = 0; row < rows && !job.no_row_scorers; ++row)
      scorers[row] = {problem, work.sequence, names_[row].head, names_[row].query};
    find_scales(q);
    if (!problem.has_qv()) return;
    const RowPlaces qv_at(problem.qv, work.sequence);
    for (int32_t row = 0; row < round_up(rows, S::kLanes); ++row)
      qv.at[row] = qv_at.at(names_[row]);
    find_scales(qv);
  }

  RAPT_SHARED void find_scales(const QueryRows<S>& of) const {
    for (int32_t row = 0; row < rows && core::is_quantized(of.operand); ++row)
      of.scales[row] =
          core::query_scale_offset(of.operand, work.sequence, names_[row].head, names_[row].query);
  }

  static int32_t first_key_of(int64_t key_tile) {
    return static_cast<int32_t>(lesser<int64_t>(key_tile * kTileKeys, core::kMaxTokens));
  }

  RowName* names_;
  Real* zeros_;
  std::byte* outer_accum_ = nullptr;
  bool first_chunk_ = true;
  bool last_chunk_ = true;
};

}  // namespace rapt::cpu
