// Prefill pays for whole vectors of rows, so the remainder, a few rows past the last whole
// vector, may go to the decode code.
#pragma once

#include "core/formats/scales.hpp"
#include "cpu/routines.hpp"

namespace rapt::cpu {

// The fewest tokens whose rows fill whole vectors. `lanes` is a power of two.
RAPT_SHARED int32_t tokens_per_step(int32_t lanes, int32_t heads) {
  return lanes / core::lesser(lanes, heads & -heads);
}

// How many of the last of `queries` the decode code does sooner. It reads the keys again, so they
// must still be cached.
RAPT_SHARED int32_t remainder_queries(const Job& job, int32_t lanes, int32_t queries,
                                      int64_t keys) {
  const core::Problem& problem = *job.problem;
  const int32_t remainder = queries % tokens_per_step(lanes, job.tiling.heads);
  const int64_t key_bytes =
      int64_t{problem.qk_dim + problem.v_dim} * core::bytes_of(problem.k.element);
  if (remainder > job.decode_queries || keys * key_bytes > kCacheBytesPerWorker ||
      core::is_quantized(problem.k) || core::is_quantized(problem.v))
    return 0;
  // Costs are in quarters of what one row costs prefill. Decode pays a little more for each row,
  // and something for reading the keys.
  constexpr int32_t kPrefillRowCost = 4;
  constexpr int32_t kDecodeRowCost = 5;
  const int32_t rows = remainder * job.tiling.heads;
  return rows * kDecodeRowCost + lanes * 3 / 2 < kPrefillRowCost * core::round_up(rows, lanes)
             ? remainder
             : 0;
}

// The same work tile, for some of its queries.
RAPT_SHARED core::WorkTile narrowed(const Job& job, core::WorkTile work, core::Range queries) {
  work.first_partial += int64_t{queries.begin - work.queries.begin} * job.tiling.heads;
  work.queries = queries;
  return work;
}

}  // namespace rapt::cpu
