// Adding up the parts of split rows, four columns to a thread.
#pragma once

#include "cuda/collective/float16_mean.cuh"
#include "cuda/job.hpp"
#include "cuda/ptx/math.cuh"

namespace rapt::cuda {

// A part's weight and some fours of its weighted values, which are zeros if it is empty.
template <class Real, int Fours = 1>
struct Piece {
  core::SoftmaxState<Real> weight;
  alignas(16) Real values[4 * Fours] = {};

  template <int Count>
  static RAPT_DEVICE Piece sum(const Piece (&pieces)[Count]) {
    Piece total{{-INFINITY, 0}};
#pragma unroll
    for (int n = 0; n < Count; ++n)
      if (!pieces[n].weight.empty())
        total.weight.row_max = fmax(total.weight.row_max, pieces[n].weight.row_max);
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const Piece& piece = pieces[n];
      const Real factor = piece.weight.rescale_to(total.weight.row_max);
      total.weight.row_sum += piece.weight.row_sum * factor;
#pragma unroll
      for (int i = 0; i < 4 * Fours; ++i) total.values[i] += piece.values[i] * factor;
    }
    return total;
  }

  // The sum over `ways` neighbouring lanes, in each of them. `lanes` are those that call this.
  RAPT_DEVICE Piece over_lanes(uint32_t lanes, int ways) const {
    if (ways == 1) return *this;
    Piece total{{weight.empty() ? Real{-INFINITY} : weight.row_max, weight.row_sum}};
#pragma unroll 1
    for (int distance = 1; distance < ways; distance *= 2)
      total.weight.row_max =
          fmax(total.weight.row_max, __shfl_xor_sync(lanes, total.weight.row_max, distance));
    const Real factor = weight.rescale_to(total.weight.row_max);
    total.weight.row_sum *= factor;
#pragma unroll
    for (int i = 0; i < 4 * Fours; ++i) total.values[i] = values[i] * factor;
#pragma unroll 1
    for (int distance = 1; distance < ways; distance *= 2) {
      total.weight.row_sum += __shfl_xor_sync(lanes, total.weight.row_sum, distance);
#pragma unroll
      for (int i = 0; i < 4 * Fours; ++i)
        total.values[i] += __shfl_xor_sync(lanes, total.values[i], distance);
    }
    return total;
  }
};

template <class Real>
struct alignas(16) Four {
  Real values[4];
};

// A thread with several fours of a row has them this far apart, so that a warp's accesses coalesce.
inline constexpr int kFoursApart = 8;

template <class Real, int Fours>
RAPT_DEVICE void store_partial(const Job& job, int64_t slot, int four,
                               const Piece<Real, Fours>& piece) {
  if (four == 0) static_cast<core::SoftmaxState<Real>*>(job.partials.weights)[slot] = piece.weight;
  auto* to = static_cast<Four<Real>*>(job.partials.values) + slot * fours_in_row(job) + four;
#pragma unroll
  for (int n = 0; n < Fours; ++n) {
    const Real* values = piece.values + 4 * n;
    if (n == 0 || four + n * kFoursApart < fours_in_row(job))
      to[n * kFoursApart] = {{values[0], values[1], values[2], values[3]}};
  }
}

// These load past the L1, which does not see what other blocks of the same launch wrote.
RAPT_DEVICE core::SoftmaxState<float> load_weight(const float* from) {
  const float2 pair = __ldcg(reinterpret_cast<const float2*>(from));
  return {pair.x, pair.y};
}

RAPT_DEVICE core::SoftmaxState<double> load_weight(const double* from) {
  return {__ldcg(from), __ldcg(from + 1)};
}

RAPT_DEVICE void load_four(float* to, const float* from) {
  const float4 four = __ldcg(reinterpret_cast<const float4*>(from));
  to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

RAPT_DEVICE void load_four(double* to, const double* from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = __ldcg(from + i);
}

template <class Real, int Fours>
RAPT_DEVICE void store_halves(const Job& job, int64_t row, int four,
                              const Piece<Real, Fours>& piece, Real factor) {
  auto* to = reinterpret_cast<uint2*>(static_cast<uint16_t*>(job.problem.out.data) + row) + four;
  const auto pair = [&](const Real* values) {
    return ptx::pack_as(job.problem.out.element, values[0] * factor, values[1] * factor);
  };
#pragma unroll
  for (int n = 0; n < Fours; ++n)
    if (4 * (four + n * kFoursApart) < job.problem.v_dim)
      to[n * kFoursApart] = {pair(piece.values + 4 * n), pair(piece.values + 4 * n + 2)};
}

template <class Real, int Fours>
RAPT_DEVICE void store_finished(const Job& job, const core::Sequence& sequence, int head, int query,
                                int four, const Piece<Real, Fours>& piece) {
  const core::View& out = job.problem.out;
  const int64_t row = core::query_offset(out, sequence, head, query);
  Real factor = piece.weight.empty() ? 0 : core::normalize(piece.weight).factor;
  if (!job.bare_finish | (job.problem.lse.data != nullptr)) {
    const auto result = core::finish_row(job.problem, sequence, head, query, piece.weight);
    if (four == 0) core::store_lse(job.problem, sequence, head, query, result.lse);
    factor = result.factor;
  }
  if (out.element == core::Element::f16) {
    float largest = 0;
#pragma unroll
    for (const Real value : piece.values) largest = fmaxf(largest, fabsf(value));
    factor = keep_mean_in_float16(factor, largest);
  }
  if (job.fours_of_halves) return store_halves(job, row, four, piece, factor);
    // Any type and any stride, in little code. Selecting keeps the values out of local memory.
#pragma unroll 1
  for (int i = 0; i < 4 * Fours; ++i) {
    const int column = 4 * (four + i / 4 * kFoursApart) + i % 4;
    Real value = 0;
#pragma unroll
    for (int n = 0; n < 4 * Fours; ++n) value = n == i ? piece.values[n] : value;
    if (column < job.problem.v_dim)
      core::store_real<Real>(out.data, out.element, row + column * out.dim_stride, value * factor);
  }
}

// Stores some columns of a work's row: to its partial slot, or finished.
template <class Real, int Fours>
RAPT_DEVICE void store_piece(const Job& job, const core::WorkTile& work, int tile_row, int four,
                             Piece<Real, Fours> piece) {
  const Row row = find_row(job, work, tile_row);
  if (!row.exists) return;
  if (piece.weight.empty() || row.query >= work.sequence.queries) piece = {};
  piece.weight.row_sum += work.sequence.poison;
  if (core::is_partial(work, row.query))
    store_partial(job, work.first_partial + tile_row, four, piece);
  else
    store_finished(job, work.sequence, row.head, row.query, four, piece);
}

// The loads that one thread has in flight.
inline constexpr int kPartsAtOnce = 8;

// Up to 2^this neighbouring lanes share the parts of four columns.
inline constexpr int kMostWayBits = 4;

// Where a row's parts are.
struct Slots {
  int64_t first;
  int64_t stride;
  int32_t count;
};

// `ways` neighbouring lanes call this together. The order of the additions is fixed.
template <class Real, int AtOnce, int Fours = 1>
RAPT_DEVICE void combine_fours(const Job& job, const core::Sequence& sequence, int head, int query,
                               const Slots& slots, int four, int ways) {
  const int way = lane_id() & (ways - 1);
  const int64_t slot = slots.first + way * slots.stride;
  const int64_t weight_step = 2 * ways * slots.stride;
  const int64_t value_step = 2 * fours_in_row(job) * weight_step;
  const auto* weights = static_cast<const Real*>(job.partials.weights) + 2 * slot;
  const auto* values =
      static_cast<const Real*>(job.partials.values) + 4 * (slot * fours_in_row(job) + four);
  using Part = Piece<Real, Fours>;
  Part total;
  const auto add = [&]<int Count>(int left) {
    Part parts[Count + 1] = {total};
#pragma unroll
    for (int i = 0; i < Count; ++i, weights += weight_step, values += value_step) {
      if (i * ways >= left) continue;
      parts[i + 1].weight = load_weight(weights);
#pragma unroll
      for (int n = 0; n < Fours; ++n)
        if (n == 0 || four + n * kFoursApart < fours_in_row(job))
          load_four(parts[i + 1].values + 4 * n, values + 4 * n * kFoursApart);
    }
    total = Part::sum(parts);
  };
  if (AtOnce > 4 && slots.count <= 4 * ways) {
    add.template operator()<4>(slots.count - way);
  } else {
#pragma unroll 1
    for (int left = slots.count - way; left > 0; left -= AtOnce * ways)
      add.template operator()<AtOnce>(left);
  }
  total = total.over_lanes(((1U << ways) - 1) << (lane_id() - way), ways);
  if (way == 0) store_finished(job, sequence, head, query, four, total);
}

}  // namespace rapt::cuda
