// The staged epilogue for an e4m3 output. A work tile's epilogue is mostly fetched afresh, so this
// runs as few instructions as it can, and leaves all that is rare to store_e4m3_rows.
#pragma once

#include "cuda/collective/quantized_epilogue.cuh"
#include "cuda/sm90/prefill/staged_epilogue.cuh"

namespace rapt::cuda::sm90 {

// Whether a lane's O accumulator surely holds no infinity.
template <int N>
RAPT_DEVICE bool is_finite(const float (&o_accum)[N]) {
  float probes[2] = {};
#pragma unroll
  for (int i = 0; i < N; i += 2)
    probes[i / 2 % 2] = fmaf(o_accum[i], o_accum[i + 1], probes[i / 2 % 2]);
  return fabsf(probes[0] + probes[1]) < INFINITY;
}

// As store_staged_rows, in the same room. It also returns false for an infinity.
template <bool HasModifiers, class Tile, int N>
RAPT_DEVICE bool store_staged_e4m3(const float (&o_accum)[N], const Softmax<HasModifiers>& softmax,
                                   const Arguments& arguments, const core::WorkTile& work,
                                   Tile tile, int first_row) {
  constexpr int kBlocks = N / detail::kInBlock;
  const Job& job = arguments.job;
  const core::Operand& out = job.problem.out;
  const uint32_t lane = detail::fresh_lane();
  first_row = hint::no_hoist(first_row);
  // Loaded first, since they are seldom in the L1. A head group divides 16.
  float head_scales[2] = {};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int head = work.first_head + ((lane / 4 + 8 * r) & (job.tiling.heads - 1));
    if (out.scaling == core::Scaling::per_head)
      head_scales[r] = *head_scale_of(out, work.sequence.index, head);
  }
  core::SoftmaxState<float> states[2] = {softmax.state(0), softmax.state(1)};
  if (__any_sync(kWholeWarp, states[0].empty() | states[1].empty() | !is_finite(o_accum)))
    return false;
  float factors[kBlocks][2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    states[r].row_sum += work.sequence.poison;
    factors[0][r] = core::normalize(states[r]).factor;
  }
  if (out.scaling == core::Scaling::per_head) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = divide_by_scale(factors[0][r], head_scales[r]);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) factors[block][r] = factor;
    }
  } else {
    const Row row = find_row(job, work, first_row + lane / 4 + 8 * (lane % 2));
    const int columns = row.exists & (lane % 4 < 2) ? job.problem.v_dim : 0;
    uint8_t* scales = static_cast<uint8_t*>(out.scales.data) +
                      core::query_offset(out.scales, work.sequence, row.head, row.query);
#pragma unroll
    for (int block = kBlocks - 1; block >= 0; --block) {
      factors[block][0] = factors[0][0], factors[block][1] = factors[0][1];
      const ScalePair pair = detail::scale_block(
          reinterpret_cast<const float(&)[detail::kInBlock]>(o_accum[detail::kInBlock * block]),
          factors[block]);
      if (core::kScaleBlock * block < columns) scales[block] = pair.byte(lane % 2);
    }
  }

  using Bytes = SharedTile<16, Tile::kDim, 1>;
  static_assert(Bytes::kBoxes == 1);
  const Bytes bytes{tile.from_row(first_row).address};
  const uint32_t own = bytes.chunk(lane / 4, 0) + lane % 4 * 2;
  ptx::wait_for_stores();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const int r = Fragment::row(i), column = i / 4 * 8;
    const float factor = factors[i / detail::kInBlock][r];
    ptx::store_e4m3_pair((own ^ column / 16 * 16) + column % 16 + 8 * r * Bytes::kSpan,
                         o_accum[i] * factor, o_accum[i + 1] * factor);
  }
  finish_staged_rows<Bytes>(states, arguments, work, bytes.address, first_row);
  return true;
}

}  // namespace rapt::cuda::sm90
