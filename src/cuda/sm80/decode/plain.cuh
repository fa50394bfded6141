// Decode's plain kernel: the one-range schedule for dense 16-bit tensors with none of the rarer
// options, in half the instructions. See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/sm80/decode/mainloop_plain.cuh"
#include "cuda/sm80/decode/one_range_end.cuh"

namespace rapt::cuda::decode {

template <class V, int Warps, int Rows, int Resident = one_range_warps(V::kVDim) / Warps>
__global__ __launch_bounds__(32 * Warps, Resident) void sm80_decode_plain(
    const __grid_constant__ PlainJob job) {
  using Mainloop = PlainMainloop<V, Warps, Rows>;
  extern __shared__ __align__(128) char memory[];
  auto* of_warps = reinterpret_cast<SharedRow<V::kVDim>*>(memory);
  ptx::pdl_trigger();

  // Find the work range, and start its loads. A CTA with none ends only after that: ptxas would
  // move all that the loads need behind the branch, and so behind the wait for the length.
  const PlainPlace place(job, 16 * Warps);
  const PlainKeys keys(job, place.sequence);
  const uint32_t steps = keys.runs_of(16);
  const uint32_t splits = min(place.groups, useful_splits(steps, Warps));
  Mainloop mainloop(job, place, keys, keys.begin / 16 + share_of(steps, place.split, splits),
                    keys.begin / 16 + share_of(steps, place.split + 1, splits));
  if (place.split >= splits) return;
  mainloop.start(place);
  if (job.quantizes())
    prefetch_head_scale(job.quantized_out, place.sequence, place.head_of(job, 0));

  const SplitTile tile(job.partials, job.counters, job.kv_heads.value, job.rows(), job.rows(),
                       job.v_dim / 4, place.split, splits);
  ready_fixup<Warps>(tile);
  mainloop.run();
  write_rows<Rows>(Rows, mainloop, of_warps);
  __syncthreads();

  const auto finish = [&]<int Vecs>(uint32_t row, uint32_t vec, const Partial<float, Vecs>& total) {
    const float factor = total.state.empty() ? 0 : core::normalize(total.state).factor;
    if (job.lse.data != nullptr && vec == 0) [[unlikely]]
      *reinterpret_cast<float*>(place.row_in(job.lse, job, row)) = core::normalize(total.state).lse;
    if constexpr (ptx::kPacksE4m3) {
      if (job.quantizes()) [[unlikely]]
        return store_e4m3_vecs<Vecs>(job.quantized_out, job.v_dim, place.sequence,
                                     place.head_of(job, row), job.query_of(row), vec, total.values,
                                     factor, 1);
    }
    const auto pair = [&](int at) {
      return ptx::pack_as(job.out_element, total.values[at] * factor,
                          total.values[at + 1] * factor);
    };
    uint2* to = reinterpret_cast<uint2*>(place.row_in(job.out, job, row)) + vec;
#pragma unroll
    for (int n = 0; n < Vecs; ++n)
      if (n == 0 || vec + n * kVecStride < tile.partials.vecs)
        to[n * kVecStride] = {pair(4 * n), pair(4 * n + 2)};
  };
  reduce_and_fix_up<Warps, Rows>(tile, keys.valid ? 0 : NAN, of_warps, finish);
}

}  // namespace rapt::cuda::decode
