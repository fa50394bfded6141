// Our kernels round cuDNN's, which tell it its batch and make its results keep our promises.
#pragma once

#include "core/kernel.hpp"
#include "cuda/cudnn/pieces.hpp"
#include "cuda/cudnn/plan.hpp"

namespace rapt::cuda::cudnn {

// Where the keys of a slot come from.
struct KeySource {
  int32_t sequence = 0;
  int32_t first_key = 0;
};

// What one of the two plans is told, and what it leaves.
struct Slots {
  Told told;
  KeySource* sources = nullptr;
  core::View out;
  float* lse = nullptr;  // compact, (slots, Hq, piece_queries)
};

struct Pass {
  core::Problem problem;
  Batching batching;
  core::View q;  // that cuDNN reads: the caller's, or a token-major copy
  Slots pieces;  // their out is the caller's, or lies as the copy of q does
  Slots splits;
  Portion* portions = nullptr;
  // The queries of the sequences that are left over, and 0 for the others; and where each sequence
  // starts in packed queries, with the capacity at the end.
  int32_t* left_over = nullptr;
  int32_t* first_rows = nullptr;
  Scalars* scalars = nullptr;
};

// An 8-bit result is in units of v's scale over this, which takes up half the bits of headroom that
// `quantize` leaves.
inline constexpr float kOutGain = 4;

// The last index below `count` whose value is at most `target`, or else 0. The values never fall.
template <class ValueAt>
RAPT_SHARED int32_t last_at_most(int32_t target, int32_t count, const ValueAt& value_at) {
  int32_t low = 0;
  for (int32_t high = count; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    (value_at(middle) <= target ? low : high) = middle;
  }
  return low;
}

// Before: writes the portions, the batches of both plans and the scalars of FP8 inputs. It also
// copies q, and fills the packed rows of no sequence.
void launch_setup(const Pass& pass, const core::Launch& launch);

// After: merges the splits, applies the sinks, and writes out and the LSE. It leaves over each
// sequence in which cuDNN may have spoilt a row.
void launch_finish(const Pass& pass, const core::Launch& launch);

}  // namespace rapt::cuda::cudnn
