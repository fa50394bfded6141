// Which problems the short kernels take, and the shape of their launch.
#pragma once

#include "cuda/runtime/launch.hpp"
#include "cuda/sm80/short/config.hpp"

namespace rapt::cuda::shorts {

// It lacks batch_invariant, since the lengths decide whether it runs.
inline constexpr core::Features kFeatures = [] {
  using enum core::Feature;
  return core::kHalfTypes | core::kBands | core::kScoreModifiers |
         core::Features{packed_queries, packed_keys, q_lens, kv_lens, kv_starts,
                        q_offsets,      fill,        sinks,  lse,     num_splits};
}();
inline constexpr std::array kFastPaths{core::kEqualLengths, core::kUnmodifiedScores,
                                       core::kNormalizeOnly};

inline constexpr int kMostHeadsInTile = 64;

// What the host knows of a problem's sizes. Of a packed side, that is the mean length.
struct Shape {
  bool is_packed = false;
  bool has_padding_mask = false;  // one row of the mask serves a whole work tile
  bool has_ragged_keys = false;
  int heads = 1;  // in a head group
  int head_groups = 1;
  int64_t batch_heads = 0;
  int64_t rows = 1;  // of a batch-head
  int64_t keys = 1;
  int64_t usual_keys = 1;  // few sequences have more
  int64_t most_keys = 1;
};

Shape shape_of(const core::Problem& problem);

core::Support can_implement(const core::Problem& problem, const core::Device& device);
core::Support suits_warps(const core::Problem& problem, const core::Device& device);
core::Support suits_warpgroups(const core::Problem& problem, const core::Device& device);

struct Plan {
  Arguments arguments;
  Grid grid;
};

Plan make_plan(const core::Problem& problem, const core::Device& device, Footprint footprint);

}  // namespace rapt::cuda::shorts
