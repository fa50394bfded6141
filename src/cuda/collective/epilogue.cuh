// The epilogue: normalises a warp's 16 rows, and writes them straight from the O accumulator.
#pragma once

#include "cuda/collective/float16_mean.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::cuda {
namespace detail {

// Lane t of a quad starts with pair t of four runs of 8 columns, and ends with all of run t.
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

// An empty row's O accumulator may be NaN, so a factor of 0 is not enough for it.
struct RowScale {
  float factor;
  bool empty;

  RAPT_DEVICE float operator()(float value) const { return empty ? 0 : value * factor; }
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
RAPT_DEVICE float factor_for(core::Element out, float factor, const float (&o_accum)[N], int r) {
  if (out != core::Element::f16) return factor;
  const auto larger = [](float a, float b) { return fmaxf(fabsf(a), fabsf(b)); };
  return keep_mean_in_float16(factor, reduce_row(o_accum, r, larger));
}

// Each store_* writes `columns` values, which is 0 for a row that is not this path's. This one has
// no branch, so that its shuffles overlap.
template <int N, class Scale, class Pack>
RAPT_DEVICE void store_16_bit(uint16_t* to, const float (&o_accum)[N], int r, Scale scale,
                              Pack pack, int columns) {
  to += lane_id() % 4 * 8;
  columns -= lane_id() % 4 * 8;
  uint32_t pieces[N / 16][4];
#pragma unroll
  for (int i = 0; i < N / 4; ++i)
    pieces[i / 4][i % 4] = pack(scale(o_accum[Fragment::index(r, 2 * i)]),
                                scale(o_accum[Fragment::index(r, 2 * i + 1)]));
  transpose_in_quads(pieces);
#pragma unroll
  for (int i = 0; i < N / 16; ++i) ptx::store_if(32 * i < columns, to + 32 * i, pieces[i]);
}

// With so large an accumulator, too few registers are left to pack it all at once.
template <int N, class Scale, class Pack>
requires(N > 128) RAPT_DEVICE void store_16_bit(uint16_t* to, const float (&o_accum)[N], int r,
                                                Scale scale, Pack pack, int columns) {
#pragma unroll
  for (int i = 0; i < N; i += 32)
    store_16_bit(to + 2 * i, reinterpret_cast<const float(&)[32]>(o_accum[i]), r, scale, pack,
                 hint::no_hoist(columns - 2 * i));
}

template <int N, class Scale>
RAPT_DEVICE void store_floats(float* to, const float (&o_accum)[N], int r, Scale scale,
                              int columns) {
#pragma unroll
  for (int n = 0; n < N / 2; n += 2)
    if (Fragment::column(n) < columns)
      *reinterpret_cast<float2*>(to + Fragment::first_column() + Fragment::column(n)) = {
          scale(o_accum[Fragment::index(r, n)]), scale(o_accum[Fragment::index(r, n + 1)])};
}

// Any type and any stride, in little code. Selecting keeps the accumulator out of local memory.
template <int N>
RAPT_DEVICE void store_any(const core::View& out, int64_t row, const float (&o_accum)[N], int r,
                           RowScale scale, int columns) {
#pragma unroll 1
  for (int n = 0; n < min(columns / 4, N / 2); ++n) {
    float value = 0;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) value = i == n ? o_accum[Fragment::index(r, i)] : value;
    core::store_real(out.data, out.element,
                     row + (Fragment::first_column() + Fragment::column(n)) * out.dim_stride,
                     scale(value));
  }
}

// The fast path for rows that are unsplit and not empty, under job.normalize_only.
template <int FirstColumn, int N, class Pack>
RAPT_DEVICE void store_normalized(const float (&o_accum)[N],
                                  const core::SoftmaxState<float> (&states)[2],
                                  const Row (&rows)[2], const Job& job, const core::WorkTile& work,
                                  Pack pack) {
  const core::Problem& problem = job.problem;
  uint16_t* to[2];
#pragma unroll
  for (int r = 0; r < 2; ++r)
    to[r] = static_cast<uint16_t*>(problem.out.data) + FirstColumn +
            core::query_offset(problem.out, work.sequence, rows[r].head, rows[r].query);
  float factors[2] = {core::normalize(states[0]).factor, core::normalize(states[1]).factor};
  if (pack.element() == core::Element::f16) {  // one branch, so that both rows' stores overlap
#pragma unroll
    for (int r = 0; r < 2; ++r) factors[r] = factor_for(core::Element::f16, factors[r], o_accum, r);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float factor = factors[r];
    store_16_bit(
        to[r], o_accum, r, [factor](float value) { return value * factor; }, pack,
        rows[r].exists ? problem.v_dim - FirstColumn : 0);
  }
  if (problem.lse.data == nullptr) return;
#pragma unroll
  for (int r = 0; r < 2; ++r)
    if (FirstColumn == 0 && rows[r].exists && lane_id() % 4 == 0)
      core::store_lse(problem, work.sequence, rows[r].head, rows[r].query,
                      core::normalize(states[r]).lse);
}

// Stores a partial's softmax state. Returns where its O accumulator goes.
template <int FirstColumn>
RAPT_DEVICE float* begin_partial(const Job& job, int64_t slot, core::SoftmaxState<float> state,
                                 bool leads) {
  if (FirstColumn == 0 && leads)
    static_cast<core::SoftmaxState<float>*>(job.partials.states)[slot] = state;
  return static_cast<float*>(job.partials.o_accum) + slot * job.problem.v_dim + FirstColumn;
}

// The fast path for a split, none of whose rows is empty.
template <int FirstColumn, int N>
RAPT_DEVICE void store_full_partial(const float (&o_accum)[N],
                                    const core::SoftmaxState<float> (&states)[2],
                                    const Row (&rows)[2], const Job& job, int64_t first_slot) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float* to = begin_partial<FirstColumn>(job, first_slot + Fragment::tile_row(0, r), states[r],
                                           rows[r].exists && lane_id() % 4 == 0);
    store_floats(
        to, o_accum, r, [](float value) { return value; },
        rows[r].exists ? job.problem.v_dim - FirstColumn : 0);
  }
}

}  // namespace detail

// An output of type E is the quickest. With Either, both 16-bit types are. Where warps
// divide the columns, the one that has the first also stores the LSE or the softmax state.
template <core::Element E, bool Either = false, int FirstColumn = 0, bool HasModifiers, int N>
RAPT_DEVICE void store_rows(const float (&o_accum)[N], const Softmax<HasModifiers>& softmax,
                            const Job& job, const core::WorkTile& work, int first_row) {
  const core::Problem& problem = job.problem;
  const core::View& out = problem.out;
  first_row = hint::no_hoist(first_row);
  Row rows[2];
  core::SoftmaxState<float> states[2];
  const detail::Packer<E, Either> pack{out.element};
  bool straight = (job.normalize_only & pack.serves()) | (work.splits > 1);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows[r] = find_row(job, work, Fragment::tile_row(first_row, r));
    states[r] = softmax.state(r);
    if (rows[r].query >= work.sequence.queries) states[r].row_sum = 0;
    straight &= !rows[r].exists | !states[r].empty();
    states[r].row_sum += work.sequence.poison;
  }

  // The straight-line paths, where every row of the warp allows one.
  if (__all_sync(kWholeWarp, straight)) {
    if (warp_uniform(work.splits > 1))
      return detail::store_full_partial<FirstColumn>(o_accum, states, rows, job,
                                                     work.first_partial + first_row);
    return detail::store_normalized<FirstColumn>(o_accum, states, rows, job, work, pack);
  }

  // Otherwise row by row: empty rows, sinks, ALiBi, and any type or stride of the output.
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int tile_row = Fragment::tile_row(first_row, r);
    const Row row = rows[r];
    const core::SoftmaxState<float> state = states[r];
    const bool leads = row.exists && lane_id() % 4 == 0;
    const bool partial = core::is_partial(work, row.query);
    const int64_t offset =
        core::query_offset(out, work.sequence, row.head, row.query) + FirstColumn * out.dim_stride;
    float* floats = static_cast<float*>(out.data) + offset;
    detail::RowScale scale{1, state.empty()};
    if (partial) {
      floats = detail::begin_partial<FirstColumn>(job, work.first_partial + tile_row, state, leads);
    } else {
      const auto result = core::finish_row(problem, work.sequence, row.head, row.query, state);
      if (FirstColumn == 0 && leads)
        core::store_lse(problem, work.sequence, row.head, row.query, result.lse);
      scale.factor = detail::factor_for(out.element, result.factor, o_accum, r);
    }

    const int columns = row.exists ? problem.v_dim - FirstColumn : 0;
    const bool as_floats = partial || (job.aligned_out && out.element == core::Element::f32);
    if (as_floats) detail::store_floats(floats, o_accum, r, scale, columns);
    if (!__any_sync(kWholeWarp, row.exists && !as_floats)) continue;
    if (job.aligned_out && pack.serves())
      detail::store_16_bit(static_cast<uint16_t*>(out.data) + offset, o_accum, r, scale, pack,
                           as_floats ? 0 : columns);
    else
      detail::store_any(out, offset, o_accum, r, scale, as_floats ? 0 : columns);
  }
}

}  // namespace rapt::cuda
