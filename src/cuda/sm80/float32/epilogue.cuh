// Writes a warp's 16 rows of one slice, for any head size.
#pragma once

#include "cuda/collective/softmax.cuh"
#include "cuda/sm80/float32/config.cuh"

namespace rapt::cuda::float32 {

template <int N>
RAPT_DEVICE void store_slice(const float (&o_accum)[N], const Softmax<true>& softmax,
                             const Arguments& arguments, const core::WorkTile& work, int first_row,
                             int first_column) {
  const Job& job = arguments.job;
  const core::Problem& problem = job.problem;
  const core::View& out = problem.out;
  first_column += Fragment::first_column();
  core::SoftmaxState<float> states[2] = {softmax.state(0), softmax.state(1)};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int tile_row = Fragment::tile_row(first_row, r);
    const Row row = find_row(job, work, tile_row);
    if (!row.exists) continue;
    core::SoftmaxState<float>& state = states[r];
    if (row.query >= work.sequence.queries) state.row_sum = 0;
    state.row_sum += work.sequence.poison;

    const bool partial = arguments.is_partial(work, row.query);
    const int64_t offset = core::query_offset(out, work.sequence, row.head, row.query);
    float* floats = static_cast<float*>(out.data) + offset;
    int columns = problem.v_dim;
    float factor = 1;
    if (partial) {
      const int64_t slot = work.first_partial + tile_row;
      if (first_column == 0)
        static_cast<core::SoftmaxState<float>*>(job.partials.states)[slot] = state;
      columns = 4 * vecs_in_row(job);
      floats = static_cast<float*>(job.partials.o_accum) + slot * columns;
    } else {
      const auto result = core::finish_row(problem, work.sequence, row.head, row.query, state);
      if (first_column == 0)
        core::store_lse(problem, work.sequence, row.head, row.query, result.lse);
      factor = result.factor;
    }

    // An empty row's O accumulator may be NaN, so a factor of 0 is not enough for it.
    const auto value = [&](int n) {
      return state.empty() ? 0 : o_accum[Fragment::index(r, n)] * factor;
    };
    columns -= first_column;
    if (partial || arguments.out_in_pairs) {
#pragma unroll
      for (int n = 0; n < N / 2; n += 2)
        if (Fragment::column(n) < columns)
          *reinterpret_cast<float2*>(floats + first_column + Fragment::column(n)) = {value(n),
                                                                                     value(n + 1)};
      continue;
    }
    if (out.element == core::Element::f32 && out.dim_stride == 1) {
#pragma unroll
      for (int n = 0; n < N / 2; ++n)
        if (Fragment::column(n) < columns) floats[first_column + Fragment::column(n)] = value(n);
      continue;
    }
    // In local memory, so that a short loop serves any type and stride. nvcc would let a bare array
    // share its place with one of the main loop's, which then leaves the registers.
    struct {
      float of[N / 2];
    } values;
#pragma unroll
    for (int n = 0; n < N / 2; ++n) values.of[n] = value(n);
#pragma unroll 1
    for (int n = 0; n < N / 2 && Fragment::column(n) < columns; ++n)
      core::store_real(out.data, out.element,
                       offset + (first_column + Fragment::column(n)) * out.dim_stride,
                       values.of[n]);
  }
}

}  // namespace rapt::cuda::float32
