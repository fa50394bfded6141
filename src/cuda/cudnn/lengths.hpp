// The lengths that cuDNN is told.
#pragma once

#include "core/sequence.hpp"
#include "cuda/cudnn/plan_key.hpp"

namespace rapt::cuda::cudnn {

struct ToldLengths {
  int32_t queries = 0;
  int32_t keys = 0;
  bool truthful = true;  // otherwise cuDNN's rows for this sequence are of no use
};

// cuDNN checks no length, and leaves a row with no key undefined. So it gets lengths that lie
// inside the buffers and give every row a key.
RAPT_SHARED ToldLengths told_lengths(const core::Problem& problem, Diagonal diagonal,
                                     int32_t sequence) {
  const core::Span queries = core::find_span(problem.queries, sequence, false, 0);
  const core::Span keys = core::find_span(problem.keys, sequence, false, 0);
  const int32_t told_queries = core::greater(queries.length, 1);
  const int32_t told_keys =
      core::greater(keys.length, diagonal == Diagonal::bottom_right ? told_queries : 1);
  return {
      told_queries, told_keys,
      queries.valid && keys.valid && told_queries == queries.length && told_keys == keys.length};
}

}  // namespace rapt::cuda::cudnn
