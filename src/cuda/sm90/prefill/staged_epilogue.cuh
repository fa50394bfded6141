// An epilogue through shared memory and TMA, which finds the rows' addresses itself. That takes a
// quarter of the instructions of storing from the registers.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/ptx/bulk_store.cuh"
#include "cuda/sm90/prefill/shared_storage.cuh"

namespace rapt::cuda::sm90 {

// Whether all the work tile's rows are finished, and TMA would write no others.
RAPT_DEVICE bool can_stage_rows(const Arguments& arguments, const core::WorkTile& work) {
  const Job& job = arguments.job;
  const bool is_clipped = job.problem.queries.storage == core::Storage::dense;
  return arguments.stages_out && work.splits == 1 && work.queries.end <= work.sequence.queries &&
         (is_clipped || work.queries.end - work.queries.begin == job.tiling.tokens);
}

// Has TMA store a warp's rows, which it has put into the boxes of a Tile from `address`.
template <class Tile>
RAPT_DEVICE void finish_staged_rows(const core::SoftmaxState<float> (&states)[2],
                                    const Arguments& arguments, const core::WorkTile& work,
                                    uint32_t address, int first_row) {
  const Job& job = arguments.job;
  ptx::fence_proxy_async();
  __syncwarp();
  if (lane_id() == 0) {
    const bool packed = job.problem.queries.storage == core::Storage::packed;
    const int token = static_cast<int>(work.sequence.first_query_row) + work.queries.begin +
                      token_of_row(job, first_row);
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box)
      ptx::store_box(arguments.out, address + box * Tile::kBoxBytes, Tile::kBoxColumns * box,
                     work.first_head, token, packed ? 0 : work.sequence.index);
    ptx::commit_stores();
  }
  __syncwarp();
  if (job.problem.lse.data == nullptr) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = find_row(job, work, Fragment::tile_row(first_row, r));
    if (row.exists && lane_id() % 4 == 0)
      core::store_lse(job.problem, work.sequence, row.head, row.query,
                      core::normalize(states[r]).lse);
  }
}

// For a warp's 16 rows of such a work tile. It returns false, with nothing stored, if one is empty.
template <core::Element E, bool HasModifiers, class Tile, int N>
RAPT_DEVICE bool store_staged_rows(const float (&o_accum)[N], const Softmax<HasModifiers>& softmax,
                                   const Arguments& arguments, const core::WorkTile& work,
                                   Tile tile, int first_row) {
  first_row = hint::no_hoist(first_row);
  core::SoftmaxState<float> states[2] = {softmax.state(0), softmax.state(1)};
  if (__any_sync(kWholeWarp, states[0].empty() | states[1].empty())) return false;
  float factors[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    states[r].row_sum += work.sequence.poison;
    factors[r] = detail::factor_for(E, core::normalize(states[r]).factor, o_accum, r);
  }
  ptx::wait_for_stores();
  __syncwarp();
#pragma unroll
  for (int step = 0; step < N / 8; ++step) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = ptx::pack<E>(o_accum[8 * step + 2 * i] * factors[i % 2],
                              o_accum[8 * step + 2 * i + 1] * factors[i % 2]);
    ptx::store_matrices(tile.fragment(first_row, step), pairs);
  }
  finish_staged_rows<Tile>(states, arguments, work, tile.from_row(first_row).address, first_row);
  return true;
}

}  // namespace rapt::cuda::sm90
