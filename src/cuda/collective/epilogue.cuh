// Writing a warp's 16 finished rows straight from its accumulators.
#pragma once

#include "cuda/collective/float16_mean.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::cuda {
namespace detail {

// Lane t of each four starts with piece t of four blocks, and ends with all of block t.
template <int Count>
RAPT_DEVICE void transpose_in_quads(uint32_t (&pieces)[Count][4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) {
      if ((i & bit) != 0) continue;
      uint32_t& low = pieces[i / 4][i % 4];
      uint32_t& high = pieces[i / 4][i % 4 + bit];
      const uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
      low = upper ? got : low;
      high = upper ? high : got;
    }
  }
}

// An empty row's sums may be NaN, so a factor of 0 is not enough for it.
struct RowScale {
  float factor;
  bool empty;

  RAPT_DEVICE float operator()(float sum) const { return empty ? 0 : sum * factor; }
};

// Packs pairs for a 16-bit output, which is of type E unless the kernel takes Either.
template <core::Element E, bool Either>
struct Packer {
  core::Element out;

  RAPT_DEVICE bool serves() const { return Either ? core::bytes_of(out) == 2 : out == E; }
  RAPT_DEVICE core::Element element() const { return Either ? out : E; }
  RAPT_DEVICE uint32_t operator()(float low, float high) const {
    return ptx::pack_as(element(), low, high);
  }
};

template <int N>
RAPT_DEVICE float factor_for(core::Element out, float factor, const float (&sums)[N], int half) {
  if (out != core::Element::f16) return factor;
  const auto larger = [](float a, float b) { return fmaxf(fabsf(a), fabsf(b)); };
  return keep_mean_in_float16(factor, reduce_row(sums, half, larger));
}

// Each store_* writes `columns` values, which is 0 for a row that is not this path's. This one has
// no branch, so that its shuffles overlap.
template <int N, class Scale, class Pack>
RAPT_DEVICE void store_16_bit(uint16_t* to, const float (&sums)[N], int half, Scale scale,
                              Pack pack, int columns) {
  to += lane_id() % 4 * 8;
  columns -= lane_id() % 4 * 8;
  uint32_t pieces[N / 16][4];
#pragma unroll
  for (int i = 0; i < N / 4; ++i)
    pieces[i / 4][i % 4] =
        pack(scale(sums[element_of(half, 2 * i)]), scale(sums[element_of(half, 2 * i + 1)]));
  transpose_in_quads(pieces);
#pragma unroll
  for (int i = 0; i < N / 16; ++i) ptx::store_if(32 * i < columns, to + 32 * i, pieces[i]);
}

template <int N, class Scale>
RAPT_DEVICE void store_floats(float* to, const float (&sums)[N], int half, Scale scale,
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

// Straight-line code for the usual end of a row: unsplit, not empty, and under job.bare_finish.
template <int N, class Pack>
RAPT_DEVICE void store_bare(const float (&sums)[N], const core::SoftmaxState<float> (&weights)[2],
                            const Row (&rows)[2], const Job& job, const core::WorkTile& work,
                            Pack pack) {
  const core::Problem& problem = job.problem;
  uint16_t* to[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    to[half] = static_cast<uint16_t*>(problem.out.data) +
               core::query_offset(problem.out, work.sequence, rows[half].head, rows[half].query);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float factor =
        factor_for(pack.element(), core::normalize(weights[half]).factor, sums, half);
    store_16_bit(
        to[half], sums, half, [factor](float sum) { return sum * factor; }, pack,
        rows[half].exists ? problem.v_dim : 0);
  }
  if (problem.lse.data == nullptr) return;
#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (rows[half].exists && lane_id() % 4 == 0)
      core::store_lse(problem, work.sequence, rows[half].head, rows[half].query,
                      core::normalize(weights[half]).lse);
}

// Stores a part's weight. Returns where its weighted values go.
RAPT_DEVICE float* begin_partial(const Job& job, int64_t slot, core::SoftmaxState<float> weight,
                                 bool leads) {
  if (leads) static_cast<core::SoftmaxState<float>*>(job.partials.weights)[slot] = weight;
  return static_cast<float*>(job.partials.values) + slot * job.problem.v_dim;
}

// The usual end of a part, none of whose rows is empty.
template <int N>
RAPT_DEVICE void store_full_part(const float (&sums)[N],
                                 const core::SoftmaxState<float> (&weights)[2],
                                 const Row (&rows)[2], const Job& job, int64_t first_slot) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* to = begin_partial(job, first_slot + lane_row(0, half), weights[half],
                              rows[half].exists && lane_id() % 4 == 0);
    store_floats(
        to, sums, half, [](float sum) { return sum; }, rows[half].exists ? job.problem.v_dim : 0);
  }
}

}  // namespace detail

// An output of type E is quickest, or one of Either 16-bit type.
template <core::Element E, bool Either = false, bool General, int N>
RAPT_DEVICE void store_rows(const float (&sums)[N], const Softmax<General>& softmax, const Job& job,
                            const core::WorkTile& work, int first_row) {
  const core::Problem& problem = job.problem;
  const core::View& out = problem.out;
  first_row = unhoisted(first_row);
  Row rows[2];
  core::SoftmaxState<float> weights[2];
  const detail::Packer<E, Either> pack{out.element};
  bool bare = (job.bare_finish & pack.serves()) | (work.splits > 1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows[half] = find_row(job, work, lane_row(first_row, half));
    weights[half] = softmax.total(half);
    if (rows[half].query >= work.sequence.queries) weights[half].row_sum = 0;
    bare &= !rows[half].exists | !weights[half].empty();
    weights[half].row_sum += work.sequence.poison;
  }
  if (__all_sync(kWholeWarp, bare)) {
    if (warp_uniform(work.splits > 1))
      return detail::store_full_part(sums, weights, rows, job, work.first_partial + first_row);
    return detail::store_bare(sums, weights, rows, job, work, pack);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int tile_row = lane_row(first_row, half);
    const Row row = rows[half];
    const core::SoftmaxState<float> weight = weights[half];
    const bool leads = row.exists && lane_id() % 4 == 0;
    const bool partial = core::is_partial(work, row.query);
    const int64_t offset = core::query_offset(out, work.sequence, row.head, row.query);
    float* floats = static_cast<float*>(out.data) + offset;
    detail::RowScale scale{1, weight.empty()};
    if (partial) {
      floats = detail::begin_partial(job, work.first_partial + tile_row, weight, leads);
    } else {
      const auto result = core::finish_row(problem, work.sequence, row.head, row.query, weight);
      if (leads) core::store_lse(problem, work.sequence, row.head, row.query, result.lse);
      scale.factor = detail::factor_for(out.element, result.factor, sums, half);
    }

    const int columns = row.exists ? problem.v_dim : 0;
    const bool as_floats = partial || (job.aligned_out && out.element == core::Element::f32);
    if (as_floats) detail::store_floats(floats, sums, half, scale, columns);
    if (!__any_sync(kWholeWarp, row.exists && !as_floats)) continue;
    if (job.aligned_out && pack.serves())
      detail::store_16_bit(static_cast<uint16_t*>(out.data) + offset, sums, half, scale, pack,
                           as_floats ? 0 : columns);
    else
      detail::store_any(out, offset, sums, half, scale, as_floats ? 0 : columns);
  }
}

}  // namespace rapt::cuda
