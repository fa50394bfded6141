// Writing a warp's 16 finished rows straight from its accumulators.
#pragma once

#include "cuda/tile/softmax.cuh"

namespace rapt::cuda {
namespace detail {

// Lane t of each four starts with piece t of four blocks, and ends with all of block t.
RAPT_DEVICE void transpose_in_quad(uint32_t (&pieces)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got =
          __shfl_xor_sync(kWholeWarp, upper ? pieces[low] : pieces[low + bit], bit);
      pieces[low] = upper ? got : pieces[low];
      pieces[low + bit] = upper ? pieces[low + bit] : got;
    }
  }
}

// An empty row's sums may be NaN, so a factor of 0 is not enough for it.
struct RowScale {
  float factor;
  bool empty;

  RAPT_DEVICE float operator()(float sum) const { return empty ? 0 : sum * factor; }
};

// Each store_* writes `columns` values, which is 0 for a row that is not this path's.
template <core::Element E, int N>
RAPT_DEVICE void store_16_bit(uint16_t* to, const float (&sums)[N], int half, RowScale scale,
                              int columns) {
  to += lane_id() % 4 * 8;
  columns -= lane_id() % 4 * 8;
#pragma unroll
  for (int n = 0; n < N / 2; n += 8) {
    uint32_t pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pieces[i] = ptx::pack<E>(sums[element_of(half, n + 2 * i)] * scale.factor,
                               sums[element_of(half, n + 2 * i + 1)] * scale.factor);
    transpose_in_quad(pieces);
    if (column_of(n) < columns && !scale.empty)
      *reinterpret_cast<uint4*>(to + column_of(n)) = {pieces[0], pieces[1], pieces[2], pieces[3]};
  }
  if (!scale.empty) return;
#pragma unroll 1
  for (int column = 0; column < columns; column += 32) *reinterpret_cast<uint4*>(to + column) = {};
}

template <int N>
RAPT_DEVICE void store_floats(float* to, const float (&sums)[N], int half, RowScale scale,
                              int columns) {
#pragma unroll
  for (int n = 0; n < N / 2; n += 2)
    if (column_of(n) < columns)
      *reinterpret_cast<float2*>(to + first_column() + column_of(n)) = {
          scale(sums[element_of(half, n)]), scale(sums[element_of(half, n + 1)])};
}

// Any type and any stride, in little code. Selecting keeps the sums out of local memory.
template <int N>
RAPT_DEVICE void store_any(const core::View& out, int64_t row, const float (&sums)[N], int half,
                           RowScale scale, int columns) {
#pragma unroll 1
  for (int n = 0; n < columns / 4; ++n) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) sum = i == n ? sums[element_of(half, i)] : sum;
    core::store_real(out.data, out.element, row + (first_column() + column_of(n)) * out.dim_stride,
                     scale(sum));
  }
}

}  // namespace detail

template <core::Element E, bool General, int N>
RAPT_DEVICE void store_rows(const float (&sums)[N], const Softmax<General>& softmax, const Job& job,
                            const core::Work& work, int first_row) {
  const core::Problem& problem = job.problem;
  const core::View& out = problem.out;
  first_row = unhoisted(first_row);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int tile_row = lane_row(first_row, half);
    const Row row = find_row(job, work, tile_row);
    core::RowWeight<float> weight = softmax.total(half);
    if (row.query >= work.sequence.queries) weight = {};
    const bool leads = row.exists && lane_id() % 4 == 0;
    const bool partial = core::is_partial(work, row.query);
    const int64_t offset = core::query_offset(out, work.sequence, row.head, row.query);
    float* floats = static_cast<float*>(out.data) + offset;
    detail::RowScale scale{1, weight.empty()};
    if (partial) {
      const int64_t slot = work.first_partial + tile_row;
      if (leads) static_cast<core::RowWeight<float>*>(job.partials.weights)[slot] = weight;
      floats = static_cast<float*>(job.partials.values) + slot * problem.v_dim;
    } else {
      const auto result = core::finish_row(problem, work.sequence, row.head, row.query, weight);
      if (leads) core::store_lse(problem, work.sequence, row.head, row.query, result.lse);
      scale.factor = result.factor;
    }

    const int columns = row.exists ? problem.v_dim : 0;
    const bool as_floats = partial || (job.aligned_out && out.element == core::Element::f32);
    if (as_floats) detail::store_floats(floats, sums, half, scale, columns);
    if (!__any_sync(kWholeWarp, row.exists && !as_floats)) continue;
    if (job.aligned_out && out.element == E)
      detail::store_16_bit<E>(static_cast<uint16_t*>(out.data) + offset, sums, half, scale,
                              as_floats ? 0 : columns);
    else
      detail::store_any(out, offset, sums, half, scale, as_floats ? 0 : columns);
  }
}

}  // namespace rapt::cuda
