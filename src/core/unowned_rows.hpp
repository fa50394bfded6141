// The rows of packed results that belong to no sequence.
#pragma once

#include "core/sequence.hpp"

namespace rapt::core {

struct RowGap {
  int64_t begin = 0;
  int64_t end = 0;
};

RAPT_SHARED int64_t first_query_row(const Problem& problem, int32_t index, TokensBefore before) {
  if (index == problem.batch) return problem.queries.capacity;
  return find_span(problem.queries, index, false, before.queries).first_row;
}

RAPT_SHARED RowGap leading_gap(const Problem& problem) {
  return {0, first_query_row(problem, 0, {})};
}

RAPT_SHARED RowGap gap_after(const Problem& problem, int32_t index, TokensBefore before) {
  const Span own = find_span(problem.queries, index, index + 1 == problem.batch, before.queries);
  return {own.first_row + own.length,
          first_query_row(problem, index + 1, step_past(problem, index, before))};
}

// These write one such row. `threads` threads share it.
RAPT_SHARED void fill_out_row(const Problem& problem, int64_t row, int32_t thread,
                              int32_t threads) {
  const View& out = problem.out;
  RAPT_NO_UNROLL
  for (int32_t head = 0; problem.fills_out && head < problem.q_heads; ++head) {
    const int64_t first = out.offset(0, head, row);
    RAPT_NO_UNROLL
    for (int32_t column = thread; column < problem.v_dim; column += threads)
      store_real<float>(out.data, out.element, first + column * out.dim_stride, 0);
  }
}

RAPT_SHARED void fill_lse_row(const Problem& problem, int64_t row, int32_t thread,
                              int32_t threads) {
  const View& lse = problem.lse;
  RAPT_NO_UNROLL
  for (int64_t head = thread; problem.fills_lse && head < problem.q_heads; head += threads)
    store_real<float>(lse.data, lse.element, lse.offset(0, head, row), -INFINITY);
}

RAPT_SHARED void fill_row(const Problem& problem, int64_t row, int32_t thread, int32_t threads) {
  fill_out_row(problem, row, thread, threads);
  fill_lse_row(problem, row, thread, threads);
}

}  // namespace rapt::core
