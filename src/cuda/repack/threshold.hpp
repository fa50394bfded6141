// Which sequences repay a copy of their keys.
#pragma once

#include "core/sparse.hpp"

namespace rapt::cuda::repack {

// Whether a kernel might read only a few of the keys that a copy has to take.
inline bool may_skip_keys(const core::Problem& problem) {
  return problem.lists || problem.ranges || problem.mask;
}

// About how many rows see each of a sequence's readable keys, masks and ranges aside.
RAPT_SHARED float rows_per_key(const core::Problem& problem, const core::Sequence& sequence) {
  if (sequence.keys.empty()) return 0;
  const auto seen = [&](int32_t query) RAPT_INLINED {
    const int32_t keys = sequence.seen_by(query).size();
    return static_cast<float>(problem.lists ? core::lesser(keys, core::listed_keys(problem.lists))
                                            : keys);
  };
  const int32_t queries = sequence.queries;
  const float mean = (seen(0) + 2 * seen(queries / 2) + seen(queries - 1)) / 4;
  return mean / static_cast<float>(sequence.keys.size()) * static_cast<float>(queries) *
         static_cast<float>(problem.group());
}

struct Threshold {
  int32_t queries = 0;
  float rows = 0;  // for each key

  RAPT_SHARED bool is_met_by(const core::Problem& problem, const core::Sequence& sequence) const {
    return sequence.queries >= queries && rows_per_key(problem, sequence) >= rows;
  }
};

}  // namespace rapt::cuda::repack
