// How many queries of a sequence decode takes, for dispatch and for decode's own tiles.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda {

// The queries whose rows fit one warp, so that a CTA's warps can divide the keys.
inline int32_t queries_in_warp(const core::Problem& problem) {
  return core::greater(16 / core::greater(problem.group(), 1), 1);
}

// Where decode and a prefill share a step, decode should get the sequences with up to so many
// queries. Larger tiles would slow its single queries, unless the whole step is small. Under
// batch_invariant no length has a say.
inline int32_t decode_most_queries(const core::Problem& problem) {
  constexpr int64_t kMostQueries = 16;
  constexpr int64_t kMostRows = 64;
  const int32_t likely = likely_queries(problem);
  const bool small = likely <= kMostQueries && int64_t{likely} * problem.group() <= kMostRows;
  return core::greater(queries_in_warp(problem), small && !problem.batch_invariant ? likely : 1);
}

// The queries that decode sizes its tiles for. A longer sequence takes several tiles. Room for as
// many as fit one warp costs single queries nothing.
inline int32_t decode_tile_queries(const core::Problem& problem) {
  const auto in_warp = static_cast<int32_t>(
      core::clamp<int64_t>(problem.queries.capacity, 1, queries_in_warp(problem)));
  if (problem.batch_invariant) return in_warp;
  return core::clamp(problem.served.most, 1, core::greater(likely_queries(problem), in_warp));
}

}  // namespace rapt::cuda
