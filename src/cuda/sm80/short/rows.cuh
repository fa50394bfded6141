// One warp's attention in the short kernels: 16 rows, during one pass over their keys.
#pragma once

#include "cuda/collective/quantized_epilogue.cuh"
#include "cuda/ptx/stmatrix.cuh"
#include "cuda/sm80/short/buffers.cuh"

namespace rapt::cuda::shorts {

// A warp's place in an assignment.
struct Rows {
  const Job& job;
  const Assignment& assigned;
  uint32_t head_group;  // counted from the assignment's first
  int first;

  RAPT_DEVICE core::WorkTile work() const {
    const core::WorkTile& shared = assigned.work;
    return {shared.sequence,
            shared.queries,
            {},
            shared.first_head + int32_t(head_group) * job.tiling.heads};
  }

  // The queries of so many rows from `first`, without those that see nothing.
  RAPT_DEVICE core::Range queries(int count) const {
    const core::Range live = live_queries(assigned.work);
    return {live.begin + token_of_row(job, first),
            min(live.begin + token_of_row(job, first + count - 1) + 1, live.end)};
  }
};

// M supplies the matmuls.
template <class M>
class WarpRows {
 public:
  using C = typename M::Config;

  float o_accum[C::kDim / 2] = {};
  Softmax<C::kHasModifiers> softmax;

  // No edge of a band cuts through `plain_keys`, and all rows see them.
  RAPT_DEVICE WarpRows(QueryTile<C> tile, bool is_live, core::Range plain_keys, bool is_banded,
                       bool masks)
      : tile_(tile),
        plain_keys_(plain_keys),
        is_live_(is_live),
        is_banded_(is_banded),
        masks_(masks) {
    if constexpr (C::kMayMovePieces) return;
    const uint32_t lane = hint::no_hoist_thread() % 32;
#pragma unroll
    for (int step = 0; step < C::kDim / 16; ++step)
      ptx::load_matrices(queries_ + 4 * step, fragment_in(tile, lane, step));
  }

  // Takes `keys`, the first of which is in the buffer's first row, in steps of 64, 32 and 16.
  RAPT_DEVICE void attend(const Rows& rows, core::Range keys, KeyBuffer<C> buffer) {
    const auto take = [&]<int Keys>() {
      step<Keys>(rows, keys.begin, buffer);
      keys.begin += Keys;
      buffer = buffer.from_row(Keys);
    };
#pragma unroll 1
    while (keys.end - keys.begin > M::kMostStepKeys - kKeyStep)
      take.template operator()<M::kMostStepKeys>();
    if constexpr (M::kMostStepKeys > 32) {
      if (keys.end - keys.begin > 32 - kKeyStep) take.template operator()<32>();
    }
    if (keys.end - keys.begin > 0) take.template operator()<16>();
  }

  // The epilogue. Rows go out through Q's tile, so that each store writes whole lines.
  RAPT_DEVICE void store(const Arguments& arguments, const Rows& rows, int tile_rows, int live_rows,
                         KeyBuffer<C> buffer) {
    const Job& job = rows.job;
    if (!arguments.stages_out) [[unlikely]] {
      if (C::kMayMovePieces && job.problem.v_dim % 8 != 0) return store_elements(rows);
      if (C::kWritesE4m3 && is_e4m3(job.problem.out))
        return store_e4m3_rows<false>(o_accum, softmax, job, rows.work(), rows.first);
      return store_rows<C::kElement>(o_accum, softmax, job, rows.work(), rows.first);
    }
    float factors[2];
    normalize(rows, tile_rows, live_rows, factors);
    const uint32_t lane = hint::no_hoist_thread() % 32;
#pragma unroll
    for (int step = 0; step < C::kDim / 16; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = o_accum + 8 * step + 2 * i;
        pairs[i] = ptx::pack<C::kElement>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
      }
      if (buffer.has_values(step / KeyBuffer<C>::kBoxSteps))
        ptx::store_matrices(fragment_in(tile_, lane, step), pairs);
    }
    __syncwarp();
    const RowSteps steps = arguments.out_steps;
    char* out = rows.assigned.out + rows.head_group * steps.head_group_bytes;
    if (moves_pieces<C>(arguments))
      return store_pieces<C::kDim, kRowsInGroup<C::kDim>>(
          boxes_of<C>(tile_, buffer.value_boxes), min(tile_rows - rows.first, kWarpRows),
          rows_from(arguments, out, steps, rows.first, tile_rows, job.problem.v_dim));
    uint4 chunks[C::kDim / 16] = {};
    const auto for_each = [&](auto visit) {
      int index = 0;
      for_each_chunk<C>(job, tile_, out, steps, rows.first, tile_rows, job.problem.v_dim,
                        [&](int box, uint32_t from, char* to, bool wanted) {
                          uint4& chunk = chunks[index++];
                          if (buffer.has_values(box)) visit(chunk, from, to, wanted);
                        });
    };
    for_each([](uint4& chunk, uint32_t from, char*, bool) { chunk = ptx::load_shared(from); });
    for_each([](uint4& chunk, uint32_t, char* to, bool wanted) {
      ptx::store_if(wanted, to, {chunk.x, chunk.y, chunk.z, chunk.w});
    });
  }

 private:
  // As QueryTile::fragment, which would be hoisted into registers that the steps need.
  static RAPT_DEVICE uint32_t fragment_in(QueryTile<C> tile, uint32_t lane, int step) {
    constexpr int kBoxSteps = KeyBuffer<C>::kBoxSteps;
    return (tile.chunk(lane % 16, lane / 16) ^ step % kBoxSteps * 32) +
           step / kBoxSteps * QueryTile<C>::kBoxBytes;
  }

  template <int Keys>
  RAPT_DEVICE void step(const Rows& rows, int first_key, KeyBuffer<C> buffer) {
    float scores[Keys / 2] = {};
    if constexpr (C::kMayMovePieces)
      M::qk(scores, tile_, buffer);
    else
      M::qk(scores, queries_, buffer);
    if (M::kTeamWarps == 1 || is_live_) {
      const StepTile tile{rows, first_key};
      if constexpr (C::kHasModifiers)
        make_scores<true>(scores, rows.job, rows.work(), rows.first, first_key, {.mask = masks_},
                          tile);
      const bool cuts_begin = first_key < plain_keys_.begin;
      if (cuts_begin || first_key + Keys > plain_keys_.end) {
        if (cuts_begin || is_banded_) [[unlikely]]
          make_scores<false>(scores, rows.job, rows.assigned.work, rows.first, first_key,
                             {.edge = true}, tile);
        else
          hide_tail(scores, plain_keys_.end - first_key);
      }
      if (softmax.template compute_p<C::kElement>(scores, rows.job) && has_begun_) [[unlikely]]
        softmax.rescale(o_accum);
    }
    has_begun_ = true;
    uint32_t p[Keys / 4];
    pack_p<C::kElement>(p, scores);
    M::pv(o_accum, p, buffer);
  }

  // A step ends less than kKeyStep past the last key.
  template <int N>
  static RAPT_DEVICE void hide_tail(float (&scores)[N], int columns) {
    columns -= Fragment::first_column();
#pragma unroll
    for (int i = N - kKeyStep / 2; i < N; ++i)
      if (i / 4 * 8 + i % 2 >= columns) scores[i] = -INFINITY;
  }

  // store_rows writes eight columns at a time, so this serves the other head sizes.
  RAPT_DEVICE void store_elements(const Rows& rows) const {
    const core::Problem& problem = rows.job.problem;
    const core::WorkTile work = rows.work();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Row row = find_row(rows.job, work, Fragment::tile_row(hint::no_hoist(rows.first), r));
      core::SoftmaxState<float> state = softmax.state(r);
      if (row.query >= work.sequence.queries) state.row_sum = 0;
      state.row_sum += work.sequence.poison;
      const auto result = core::finish_row(problem, work.sequence, row.head, row.query, state);
      if (row.exists && lane_id() % 4 == 0)
        core::store_lse(problem, work.sequence, row.head, row.query, result.lse);
      // The lane has two of every eight columns, and store_any a quarter of those it is given.
      const int columns = row.exists ? max(problem.v_dim - Fragment::first_column(), 0) : 0;
      cuda::detail::store_any(
          problem.out, core::query_offset(problem.out, work.sequence, row.head, row.query), o_accum,
          r,
          {cuda::detail::factor_for(problem.out.element, result.factor, o_accum, r), state.empty()},
          4 * (columns / 8 * 2 + min(columns % 8, 2)));
    }
  }

  // Finds what to multiply each row of the O accumulator by, and stores the LSE.
  RAPT_DEVICE void normalize(const Rows& rows, int tile_rows, int live_rows, float (&factors)[2]) {
    const Job& job = rows.job;
    core::SoftmaxState<float> states[2];
    bool is_empty[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = Fragment::tile_row(rows.first, r);
      states[r] = softmax.state(r);
      is_empty[r] = row < tile_rows && (row >= live_rows || states[r].empty());
      factors[r] =
          cuda::detail::factor_for(C::kElement, core::normalize(states[r]).factor, o_accum, r);
    }
    if (__any_sync(kWholeWarp, is_empty[0] | is_empty[1])) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < C::kDim / 2; ++i)
        o_accum[i] = is_empty[Fragment::row(i)] ? 0 : o_accum[i];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (!is_empty[r]) continue;
        factors[r] = states[r].row_sum = rows.assigned.work.sequence.poison;
        states[r].row_max = 0;
      }
    }
    if (job.problem.lse.data == nullptr) [[likely]]
      return;
    const core::WorkTile work = rows.work();
    const int r = lane_id() % 4;
    const Row row = find_row(job, work, Fragment::tile_row(rows.first, r));
    if (r < 2 && row.exists)
      core::store_lse(job.problem, work.sequence, row.head, row.query,
                      core::normalize(r == 0 ? states[0] : states[1]).lse);
  }

  // What make_scores needs of a step's keys.
  struct StepTile {
    static constexpr bool kMayHaveRanges = false;

    const Rows& rows;
    int first_key;

    RAPT_DEVICE core::Corner corner() const {
      const auto [band, keys] = rows.assigned.corner;
      const int shift = rows.assigned.work.queries.begin - first_key;
      return {{band.begin + shift, band.end + shift},
              {keys.begin - first_key, keys.end - first_key}};
    }

    template <int N>
    RAPT_DEVICE void apply_mask(float (&scores)[N], int first_row) const {
      shorts::apply_mask<C::kElement>(scores, rows.job, rows.work(), first_row, first_key);
    }
  };

  QueryTile<C> tile_;
  uint32_t queries_[C::kDim / 4];  // unless Q stays in its tile
  core::Range plain_keys_;
  bool is_live_;
  bool is_banded_;
  bool masks_;
  bool has_begun_ = false;
};

}  // namespace rapt::cuda::shorts
