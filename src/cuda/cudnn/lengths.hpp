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
  const int32_t queries = core::find_extent(problem.queries, sequence, 0).length;
  const int32_t keys = core::find_extent(problem.keys, sequence, 0).length;
  const int32_t told_queries = core::greater(queries, 1);
  const int32_t told_keys =
      core::greater(keys, diagonal == Diagonal::bottom_right ? told_queries : 1);
  return {told_queries, told_keys, told_queries == queries && told_keys == keys};
}

}  // namespace rapt::cuda::cudnn
