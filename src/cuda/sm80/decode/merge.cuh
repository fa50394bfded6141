// How decode's threads lie over a tile's rows, and merge a row's partial results. This code runs
// once, at over five cycles an instruction, so it is kept short and nearly free of branches.
#pragma once

#include "cuda/collective/combine.cuh"
#include "cuda/sm80/decode/config.cuh"

namespace rapt::cuda::decode {

// A row's vectors of four columns.
template <int VDim>
inline constexpr int kVecs = VDim / 4;

// A thread has one vector where the threads are enough for all. Otherwise it has so many,
// kVecStride apart, and finds the row and its factors once for them.
template <int VDim>
inline constexpr int kWideVecs = kVecs<VDim> / kVecStride;

// Calls visit(row, vec, exists) for this thread's Vecs vectors of some rows, which have `vecs`.
// Warps stay whole: a lane with no vector gets a neighbour's.
template <int VDim, int Vecs, int Threads = kThreads, class Visit>
RAPT_DEVICE void for_each_vec(uint32_t vecs, core::Range rows, Visit visit) {
  constexpr uint32_t kRowThreads = kVecs<VDim> / Vecs;
  const uint32_t end = rows.end * kRowThreads;
  const uint32_t vec = threadIdx.x % kRowThreads;
#pragma unroll 1
  for (uint32_t at = rows.begin * kRowThreads + threadIdx.x; at - lane_id() < end; at += Threads)
    visit(min(at, end - 1) / kRowThreads, min(vec, vecs - 1), at < end && vec < vecs);
}

// Merges the thread's vectors of a row over `count` partials, in a fixed order. state_of(i) loads
// partial i's state, and vec_of(i, n) its nth vector. The whole warp calls this, and AtOnce
// neighbouring lanes have the same row. Each finds one partial's factor for them all, while the
// vectors are in flight. Each rounding is spelt out, so that both kernels give the same bits.
template <uint32_t AtOnce, int Vecs, class StateOf, class VecOf>
RAPT_DEVICE Partial<float, Vecs> merge_partials(uint32_t count, StateOf state_of, VecOf vec_of) {
  const uint32_t lane = lane_id() % AtOnce;
  Partial<float, Vecs> total;
  uint32_t first = 0;
#pragma unroll 1
  do {
    const float2 stored = state_of(min(first + lane, count - 1));
    const core::SoftmaxState<float> own{stored.x, first + lane < count ? stored.y : 0};
    float4 loaded[AtOnce][Vecs];
#pragma unroll
    for (uint32_t i = 0; i < AtOnce * Vecs; ++i)
      loaded[i / Vecs][i % Vecs] = vec_of(min(first + i / Vecs, count - 1), i % Vecs);

    float row_max = fmaxf(total.state.empty() ? -INFINITY : total.state.row_max,
                          own.empty() ? -INFINITY : own.row_max);
#pragma unroll
    for (uint32_t distance = 1; distance < AtOnce; distance *= 2)
      row_max = fmaxf(row_max, __shfl_xor_sync(kWholeWarp, row_max, distance));
    const float own_factor = own.rescale_to(row_max);
    const float factor = total.state.rescale_to(row_max);
    float row_sum = __fmul_rn(own.row_sum, own_factor);
#pragma unroll
    for (uint32_t distance = 1; distance < AtOnce; distance *= 2)
      row_sum += __shfl_xor_sync(kWholeWarp, row_sum, distance);
    total.state = {row_max, fmaf(total.state.row_sum, factor, row_sum)};
#pragma unroll
    for (float& value : total.values) value = __fmul_rn(value, factor);
#pragma unroll
    for (uint32_t i = 0; i < AtOnce; ++i) {
      const float weight = __shfl_sync(kWholeWarp, own_factor, i, AtOnce);
#pragma unroll
      for (int n = 0; n < Vecs; ++n) {
        float* values = total.values + 4 * n;
        const auto add = [&](int at, float value) { values[at] = fmaf(value, weight, values[at]); };
        add(0, loaded[i][n].x), add(1, loaded[i][n].y);
        add(2, loaded[i][n].z), add(3, loaded[i][n].w);
      }
    }
  } while ((first += AtOnce) < count);
  return total;
}

// How many a thread of a fix-up has in flight.
template <int Vecs>
inline constexpr uint32_t kPartialsAtOnce = Vecs == 1 ? 16 : 4;

// An output tile's partials in the workspace: row r of split s is in slot first + s * stride + r.
// Other CTAs of this launch wrote them, so they are read past the L1.
struct TilePartials {
  Partials memory;
  uint32_t vecs;  // in a row
  uint32_t first;
  uint32_t stride;
  uint32_t splits;

  RAPT_DEVICE float2* state(uint32_t split, uint32_t row) const {
    return static_cast<float2*>(memory.states) + first + (split * stride + row);
  }

  // A vector past the row's end gives way to its last.
  RAPT_DEVICE float4* vec(uint32_t split, uint32_t row, uint32_t index) const {
    auto* in_split_0 = static_cast<float4*>(memory.o_accum) +
                       (uint64_t{first + row} * vecs + min(index, vecs - 1));
    return reinterpret_cast<float4*>(const_cast<char*>(hint::mad_wide(
        reinterpret_cast<char*>(in_split_0), split, stride * vecs * sizeof(float4))));
  }

  // The whole warp calls this. It calls see(a, b) with each two floats that it loads.
  template <uint32_t AtOnce, int Vecs, class See>
  RAPT_DEVICE Partial<float, Vecs> merge(uint32_t row, uint32_t first_vec, See see) const {
    const auto state_of = [&](uint32_t split) {
      const float2 pair = ptx::load_relaxed(state(split, row));
      see(pair.x, pair.y);
      return pair;
    };
    return merge_partials<AtOnce, Vecs>(splits, state_of, [&](uint32_t split, int n) {
      const float4 four = ptx::load_relaxed(vec(split, row, first_vec + n * kVecStride));
      see(four.x, four.y), see(four.z, four.w);
      return four;
    });
  }
};

// Whether a fix-up ends sooner with kWideVecs vectors for each thread, or with more splits at once.
template <int Threads>
RAPT_SHARED bool fixes_up_widely(int64_t rows, int64_t splits) {
  return splits <= 4 || rows * kVecStride >= Threads;
}

// Calls visit<Vecs>() with the vectors for each thread.
template <int VDim, int Threads, class Visit>
RAPT_DEVICE void with_fixup_width(uint32_t rows, uint32_t splits, Visit visit) {
  if (fixes_up_widely<Threads>(rows, splits))
    visit.template operator()<kWideVecs<VDim>>();
  else
    visit.template operator()<1>();
}

}  // namespace rapt::cuda::decode
