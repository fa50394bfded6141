// Split-KV's combine: merging a row's partial results, and storing the row. A thread works on
// vectors of four columns. Every reduction of attention's partials on the GPU is built on
// Partial::merge.
#pragma once

#include "cuda/collective/float16_mean.cuh"
#include "cuda/collective/quantize.cuh"
#include "cuda/job.hpp"
#include "cuda/ptx/math.cuh"

namespace rapt::cuda {

template <class Real>
struct alignas(16) Vec4 {
  Real values[4];
};

// A softmax state and some vectors of its O accumulator, which are zeros if the state is empty.
template <class Real, int Vecs = 1>
struct Partial {
  core::SoftmaxState<Real> state;
  alignas(16) Real values[4 * Vecs] = {};

  // From a stored state and vector. Where `counts` is false it is empty, and its values only have
  // to be finite. So a short list can be padded with copies, which takes no branch.
  RAPT_DEVICE void load(float2 stored, const Vec4<Real>& vec, bool counts) {
    static_assert(Vecs == 1);
    state = {stored.x, counts ? stored.y : 0};
    reinterpret_cast<Vec4<Real>&>(values) = vec;
  }

  template <int Count>
  static RAPT_DEVICE Partial merge(const Partial (&partials)[Count]) {
    Partial total{{-INFINITY, 0}};
#pragma unroll
    for (int n = 0; n < Count; ++n)
      if (!partials[n].state.empty())
        total.state.row_max = fmax(total.state.row_max, partials[n].state.row_max);
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const Partial& partial = partials[n];
      const Real factor = partial.state.rescale_to(total.state.row_max);
      total.state.row_sum += partial.state.row_sum * factor;
#pragma unroll
      for (int i = 0; i < 4 * Vecs; ++i) total.values[i] += partial.values[i] * factor;
    }
    return total;
  }

  // The merge over `ways` neighbouring lanes, in each of them. `lanes` are those that call this.
  RAPT_DEVICE Partial merge_over_lanes(uint32_t lanes, int ways) const {
    if (ways == 1) return *this;
    Partial total{{state.empty() ? Real{-INFINITY} : state.row_max, state.row_sum}};
#pragma unroll 1
    for (int distance = 1; distance < ways; distance *= 2)
      total.state.row_max =
          fmax(total.state.row_max, __shfl_xor_sync(lanes, total.state.row_max, distance));
    const Real factor = state.rescale_to(total.state.row_max);
    total.state.row_sum *= factor;
#pragma unroll
    for (int i = 0; i < 4 * Vecs; ++i) total.values[i] = values[i] * factor;
#pragma unroll 1
    for (int distance = 1; distance < ways; distance *= 2) {
      total.state.row_sum += __shfl_xor_sync(lanes, total.state.row_sum, distance);
#pragma unroll
      for (int i = 0; i < 4 * Vecs; ++i)
        total.values[i] += __shfl_xor_sync(lanes, total.values[i], distance);
    }
    return total;
  }
};

// A thread with several vectors of a row has them this far apart, so a warp's accesses coalesce.
inline constexpr int kVecStride = 8;
static_assert(kVecStride == kVecsInBlock);

template <class Real, int Vecs>
RAPT_DEVICE void store_partial(const Job& job, int64_t slot, int vec,
                               const Partial<Real, Vecs>& partial) {
  if (vec == 0) static_cast<core::SoftmaxState<Real>*>(job.partials.states)[slot] = partial.state;
  auto* to = static_cast<Vec4<Real>*>(job.partials.o_accum) + slot * vecs_in_row(job) + vec;
#pragma unroll
  for (int n = 0; n < Vecs; ++n) {
    const Real* values = partial.values + 4 * n;
    if (n == 0 || vec + n * kVecStride < vecs_in_row(job))
      to[n * kVecStride] = {{values[0], values[1], values[2], values[3]}};
  }
}

// These load past the L1, which does not see what other CTAs of the same launch wrote.
RAPT_DEVICE core::SoftmaxState<float> load_state(const float* from) {
  const float2 pair = __ldcg(reinterpret_cast<const float2*>(from));
  return {pair.x, pair.y};
}

RAPT_DEVICE core::SoftmaxState<double> load_state(const double* from) {
  return {__ldcg(from), __ldcg(from + 1)};
}

RAPT_DEVICE void load_vec(float* to, const float* from) {
  const float4 vec = __ldcg(reinterpret_cast<const float4*>(from));
  to[0] = vec.x, to[1] = vec.y, to[2] = vec.z, to[3] = vec.w;
}

RAPT_DEVICE void load_vec(double* to, const double* from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = __ldcg(from + i);
}

template <class Real, int Vecs>
RAPT_DEVICE void store_halves(const Job& job, int64_t row, int vec,
                              const Partial<Real, Vecs>& partial, Real factor) {
  auto* to = reinterpret_cast<uint2*>(static_cast<uint16_t*>(job.problem.out.data) + row) + vec;
  const auto pair = [&](const Real* values) {
    return ptx::pack_as(job.problem.out.element, values[0] * factor, values[1] * factor);
  };
#pragma unroll
  for (int n = 0; n < Vecs; ++n)
    if (4 * (vec + n * kVecStride) < job.problem.v_dim)
      to[n * kVecStride] = {pair(partial.values + 4 * n), pair(partial.values + 4 * n + 2)};
}

// RoundedP says that the matmul had P rounded, and the row sum did not. See float16_mean.cuh.
// Quantizes compiles in an e4m3 output, for which store_e4m3_vecs says who calls this.
template <bool RoundedP = false, bool Quantizes = false, class Real, int Vecs>
RAPT_DEVICE void store_finished(const Job& job, const core::Sequence& sequence, int head, int query,
                                int vec, const Partial<Real, Vecs>& partial, int ways = 1) {
  const core::Operand& out = job.problem.out;
  const int64_t row = core::query_offset(out, sequence, head, query);
  Real factor = partial.state.empty() ? 0 : core::normalize(partial.state).factor;
  if (!job.normalize_only | (job.problem.lse.data != nullptr)) [[unlikely]] {
    const auto result = core::finish_row(job.problem, sequence, head, query, partial.state);
    if (vec == 0) core::store_lse(job.problem, sequence, head, query, result.lse);
    factor = result.factor;
  }
  if (RoundedP && out.element == core::Element::f16) {
    float largest = 0;
#pragma unroll
    for (const Real value : partial.values) largest = fmaxf(largest, fabsf(value));
    factor = keep_mean_in_float16(factor, largest);
  }
  if (job.out_is_half4) [[likely]]
    return store_halves(job, row, vec, partial, factor);
  if constexpr (Quantizes && ptx::kPacksE4m3) {
    if (is_e4m3(out))
      return store_e4m3_vecs<Vecs>(out, job.problem.v_dim, sequence.index, head,
                                   sequence.first_query_row + query, vec, partial.values, factor,
                                   ways);
  }
  // Any type and any stride, in little code. Selecting keeps the values out of local memory.
#pragma unroll 1
  for (int i = 0; i < 4 * Vecs; ++i) {
    const int column = 4 * (vec + i / 4 * kVecStride) + i % 4;
    Real value = 0;
#pragma unroll
    for (int n = 0; n < 4 * Vecs; ++n) value = n == i ? partial.values[n] : value;
    if (column < job.problem.v_dim)
      core::store_real<Real>(out.data, out.element, row + column * out.dim_stride, value * factor);
  }
}

// Stores some columns of a work tile's row: to its partial slot if it is split, or else finished.
template <class Real, int Vecs, bool Quantizes = false>
RAPT_DEVICE void store_row_part(const Job& job, const core::WorkTile& work, int tile_row, int vec,
                                Partial<Real, Vecs> partial) {
  const Row row = find_row(job, work, tile_row);
  if (!row.exists) return;
  if (partial.state.empty() || row.query >= work.sequence.queries) partial = {};
  partial.state.row_sum += work.sequence.poison;
  if (core::is_partial(work, row.query))
    store_partial(job, work.first_partial + tile_row, vec, partial);
  else
    store_finished<false, Quantizes>(job, work.sequence, row.head, row.query, vec, partial);
}

// The loads that one thread has in flight.
inline constexpr int kSplitsAtOnce = 8;

// Up to 2^this neighbouring lanes, the `ways`, divide the splits of one vector among them.
inline constexpr int kMostWayBits = 4;

// The threads of an MXFP8 block must be in one warp.
RAPT_SHARED int most_way_bits(const Job& job) {
  return job.problem.out.scaling == core::Scaling::blocks_of_dims ? 2 : kMostWayBits;
}

// Where a row's partials are.
struct Slots {
  int64_t first;
  int64_t stride;
  int32_t count;
};

// Merges some vectors of a row from the workspace, and stores them. `ways` neighbouring lanes call
// this together. The order of the additions is fixed.
template <class Real, int AtOnce, int Vecs = 1, bool RoundedP = false, bool Quantizes = false>
RAPT_DEVICE void combine_vecs(const Job& job, const core::Sequence& sequence, int head, int query,
                              const Slots& slots, int vec, int ways) {
  if (Quantizes && slots.count > 0) prefetch_head_scale(job.problem.out, sequence.index, head);
  const int way = lane_id() & (ways - 1);
  const int64_t slot = slots.first + way * slots.stride;
  const int64_t state_step = 2 * ways * slots.stride;
  const int64_t o_step = 2 * vecs_in_row(job) * state_step;
  const auto* states = static_cast<const Real*>(job.partials.states) + 2 * slot;
  const auto* values =
      static_cast<const Real*>(job.partials.o_accum) + 4 * (slot * vecs_in_row(job) + vec);
  using Own = Partial<Real, Vecs>;
  Own total;
  const auto add = [&]<int Count>(int left) {
    Own partials[Count + 1] = {total};
#pragma unroll
    for (int i = 0; i < Count; ++i, states += state_step, values += o_step) {
      if (i * ways >= left) continue;
      partials[i + 1].state = load_state(states);
#pragma unroll
      for (int n = 0; n < Vecs; ++n)
        if (n == 0 || vec + n * kVecStride < vecs_in_row(job))
          load_vec(partials[i + 1].values + 4 * n, values + 4 * n * kVecStride);
    }
    total = Own::merge(partials);
  };
  if (AtOnce > 4 && slots.count <= 4 * ways) {
    add.template operator()<4>(slots.count - way);
  } else {
#pragma unroll 1
    for (int left = slots.count - way; left > 0; left -= AtOnce * ways)
      add.template operator()<AtOnce>(left);
  }
  total = total.merge_over_lanes(((1U << ways) - 1) << (lane_id() - way), ways);
  if (way == 0) store_finished<RoundedP, Quantizes>(job, sequence, head, query, vec, total, ways);
}

}  // namespace rapt::cuda
