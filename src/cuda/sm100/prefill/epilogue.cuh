// The warps that finish and store each half's rows, while the others go on to the next work tile.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/head_scales.cuh"
#include "cuda/sm100/prefill/shared_storage.cuh"

namespace rapt::cuda::sm100 {

// A thread's row of the O accumulator, on its way out.
struct FinishedRow {
  uint32_t address;  // in tensor memory
  bool attended;     // otherwise that holds nothing of this work tile
  cuda::detail::RowScale scale;

  template <int N>
  RAPT_DEVICE void read(float (&o)[N], int first, core::Element out) const {
    if (attended)
      tcgen05::load(o, address + first);
    else
      clear(o);
    cuda::detail::RowScale own = scale;
    if (out == core::Element::f16) {
      float largest = 0;
#pragma unroll
      for (const float value : o) largest = fmaxf(largest, fabsf(value));
      own.factor = keep_mean_in_float16(own.factor, largest);
    }
#pragma unroll
    for (float& value : o) value = own(value);
  }
};

// For aligned rows whose elements have Bytes. `to` is null for a row that is not this path's. A
// quad's four rows are exchanged, so that each store of the quad has 64 bytes of one row.
template <int Bytes>
RAPT_DEVICE void store_aligned(const FinishedRow& row, char* to, core::Element out, int columns) {
  constexpr int kInChunk = 16 / Bytes;
  if (!__any_sync(kWholeWarp, to != nullptr)) return;
#pragma unroll 1
  for (int first = 0; first < columns; first += 4 * kInChunk) {
    float o[4 * kInChunk];
    row.read(o, first, out);
    uint32_t words[4][4];  // by their place in a chunk, and by chunk
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if constexpr (Bytes == 2)
        words[i % 4][i / 4] = ptx::pack_as(out, o[2 * i], o[2 * i + 1]);
      else
        words[i % 4][i / 4] = __float_as_uint(o[i]);
    }
    cuda::detail::transpose_in_quads(words);
    const int column = first + lane_id() % 4 * kInChunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto* start =
          reinterpret_cast<char*>(__shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(to), i, 4));
      ptx::store_if(start != nullptr && column < columns, start + column * Bytes,
                    {words[0][i], words[1][i], words[2][i], words[3][i]});
    }
  }
}

// Any type and any stride. `wanted` is false for a row that is not this path's.
RAPT_DEVICE void store_strided(const FinishedRow& row, bool wanted, const core::View& out,
                               int64_t offset, int columns) {
  constexpr int kAtOnce = 16;
  if (!__any_sync(kWholeWarp, wanted)) return;
#pragma unroll 1
  for (int first = 0; first < columns; first += kAtOnce) {
    float o[kAtOnce];
    row.read(o, first, out.element);
#pragma unroll 1
    for (int column = 0; wanted && column < min(columns - first, kAtOnce); ++column) {
      float value = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) value = i == column ? o[i] : value;
      core::store_real(out.data, out.element, offset + (first + column) * out.dim_stride, value);
    }
    __syncwarp();
  }
}

// `stored` is the row's softmax state if its half has attended, and otherwise null.
RAPT_DEVICE void finish_half(const Arguments& arguments, const core::WorkTile& work, int half,
                             uint32_t o_address, const core::SoftmaxState<float>* stored) {
  const Job& job = arguments.job;
  const core::Problem& problem = job.problem;
  const core::View& out = problem.out;
  const int index = static_cast<int>(threadIdx.x % kRows);
  const Row row = find_half_row(arguments, work, half, index);
  core::SoftmaxState<float> state;
  if (stored != nullptr && is_live(work, row)) state = stored[index];
  state.row_sum += work.sequence.poison;

  FinishedRow finished{o_address,
                       stored != nullptr,
                       {head_scale<false>(problem.v, work, work.kv_head), state.empty()}};
  const int64_t offset = core::query_offset(out, work.sequence, row.head, row.query);
  const int bytes = core::bytes_of(out.element);
  char* aligned = nullptr;
  bool as_floats = true;
  if (row.exists && core::is_partial(work, row.query)) {
    const int64_t slot = work.first_partial + half * arguments.half_rows() + index;
    aligned = reinterpret_cast<char*>(cuda::detail::begin_partial<0>(job, slot, state, true));
  } else if (row.exists) {
    const auto result = core::finish_row(problem, work.sequence, row.head, row.query, state);
    core::store_lse(problem, work.sequence, row.head, row.query, result.lse);
    finished.scale.factor *= result.factor;
    as_floats = bytes == 4;
    if (job.aligned_out && bytes <= 4) aligned = static_cast<char*>(out.data) + offset * bytes;
  }
  __syncwarp();
  store_strided(finished, row.exists && aligned == nullptr, out, offset, problem.v_dim);
  store_aligned<4>(finished, as_floats ? aligned : nullptr, core::Element::f32, problem.v_dim);
  store_aligned<2>(finished, as_floats ? nullptr : aligned, out.element, problem.v_dim);
}

template <class Config>
RAPT_DEVICE void finish_work_tiles(const Arguments& arguments, SharedStorage<Config>& shared) {
  const uint32_t lanes = shared.own_lanes();
  HalfBits parities;
  shared.for_each_work_slot([&](const WorkSlot& slot) {
    if (warp_uniform(slot.ends)) return;
#pragma unroll 1
    for (int half = 0; half < kHalves; ++half) {
      Handover& handover = shared.handovers[half];
      const bool attended = half < warp_uniform(slot.halves);
      if (attended) {
        handover.o_full.wait(parities[half]);
        parities.flip(half);
        tcgen05::fence_after_sync();
      }
      finish_half(arguments, slot.work, half, lanes + o_column(half),
                  attended ? handover.states : nullptr);
      if (attended) {
        tcgen05::fence_before_sync();
        handover.o_read.arrive();
      }
    }
  });
}

}  // namespace rapt::cuda::sm100
