// A CTA reading a whole batch's lengths, a run of sequences to each thread.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cuda/std/functional>

#include "core/sequence.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda {

template <int Threads>
RAPT_DEVICE core::Range sequences_of_thread(int32_t batch) {
  const uint32_t each = (static_cast<uint32_t>(batch) + Threads - 1) / Threads;
  const uint32_t begin = core::lesser<uint32_t>(threadIdx.x * each, batch);
  return {static_cast<int32_t>(begin),
          static_cast<int32_t>(core::lesser<uint32_t>(begin + each, batch))};
}

// The sum over all earlier threads. A kernel may call this once for each type.
template <int Threads, class T, class Add = ::cuda::std::plus<>>
RAPT_DEVICE T scan_cta(T mine, T& total, Add add = {}) {
  using Scan = cub::BlockScan<T, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  Scan(storage).ExclusiveScan(mine, mine, T{}, add, total);
  return mine;
}

// For the first of the thread's sequences. The whole CTA calls this.
template <int Threads>
RAPT_DEVICE core::TokensBefore tokens_before(const core::Problem& problem, core::Range mine) {
  constexpr auto kPacked = core::Storage::packed;
  if (problem.queries.storage != kPacked && problem.keys.storage != kPacked) return {};
  core::TokensBefore tokens, total;
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index)
    tokens = core::step_past(problem, index, tokens);
  return scan_cta<Threads>(tokens, total, [&](core::TokensBefore a, core::TokensBefore b) {
    return core::join(problem, a, b);
  });
}

}  // namespace rapt::cuda
