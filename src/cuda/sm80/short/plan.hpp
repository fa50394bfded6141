// Which problems the short kernels take, and the shape of their launch.
#pragma once

#include "cuda/runtime/launch.hpp"
#include "cuda/sm80/short/config.hpp"

namespace rapt::cuda::shorts {

// It lacks batch_invariant, since the lengths decide whether it runs.
inline constexpr core::Features kFeatures = [] {
  using enum core::Feature;
  return core::kHalfTypes | core::kBands | core::kScoreModifiers |
         core::Features{packed_queries, packed_keys, q_lens, kv_lens,    kv_starts,    q_offsets,
                        fill,           sinks,       lse,    num_splits, quantized_out};
}();
// Only its prefix sums tell one packed sequence from another.
inline constexpr core::FastPath kPrefixSums{
    "prefix sums", core::kHalfTypes | [] {
      using enum core::Feature;
      return core::Features{packed_queries, packed_keys, right_bound,  left_bound, q_offset,
                            odd_scale,      softcap,     alibi,        sinks,      lse,
                            fill,           num_splits,  quantized_out};
    }()};
inline constexpr std::array kFastPaths{core::kEqualLengths, kPrefixSums, core::kUnmodifiedScores,
                                       core::kNormalizeOnly};

inline constexpr int kMostHeadsInTile = 64;
// The rows, keys and head size of a tile in sm90_short's one-step main loop.
inline constexpr int kOneStepSize = 128;

// What the host knows of a problem's sizes. Of a packed side, that is the mean length.
struct Shape {
  bool is_packed = false;
  bool has_padding_mask = false;  // one row of the mask serves a whole work tile
  bool has_ragged_keys = false;
  bool has_pieces = false;  // some rows are not whole chunks
  int heads = 1;            // in a head group
  int head_groups = 1;
  int64_t batch_heads = 0;
  int64_t rows = 1;  // of a batch-head
  int64_t keys = 1;
  int64_t usual_keys = 1;  // few sequences have more
  int64_t most_keys = 1;
};

Shape shape_of(const core::Problem& problem);

// Whether the output can leave through shared memory.
bool stages_out(const core::Problem& problem, int piece_bytes);

// The largest pieces, of 16, 4 or 2 bytes, that all rows consist of.
int piece_bytes_of(const core::Problem& problem);

// What each of so many CTAs on a multiprocessor can have, beside its static variables.
inline int most_shared_bytes(const core::Device& device, int ctas) {
  return device.shared_bytes_per_multiprocessor / ctas - 2048;
}

core::Support can_read_chunks(const core::Problem& problem, const core::Device& device);
core::Support can_read_any_rows(const core::Problem& problem, const core::Device& device);
// Whether sm90_short runs its main loop for keys that make one step.
bool takes_one_step(const core::Problem& problem);
core::Support suits_warps(const core::Problem& problem, const core::Device& device);
core::Support suits_warpgroups(const core::Problem& problem, const core::Device& device);

struct Plan {
  Arguments arguments;
  Grid grid;
};

Plan make_plan(const core::Problem& problem, const core::Device& device, Footprint footprint);

}  // namespace rapt::cuda::shorts
