// The variants of the short kernels, and what the host hands to them.
#pragma once

#include "core/kernel.hpp"
#include "cuda/job.hpp"

namespace rapt::cuda::shorts {

inline constexpr int kWarpRows = 16;
inline constexpr int kKeyStep = 16;  // the depth of one PV matmul
inline constexpr int kPackedWarps = 4;
inline constexpr int kMostWarps = 8;
inline constexpr int kChunkBytes = 16;
inline constexpr int kWideDim = 256;
// On each side, so that a position plus a band's edge fits 32 bits.
inline constexpr int32_t kMostTokens = (1 << 30) - 1;

// Smaller head sizes are padded with zeros as they are loaded.
template <core::Element E, bool HasModifiers, int Dim, bool MovesPieces = false>
struct Config {
  static constexpr bool kHasModifiers = HasModifiers;
  static constexpr core::Element kElement = E;
  static constexpr int kDim = Dim;
  // One variant serves all head sizes above 128, and leaves out the boxes that a call lacks.
  static constexpr bool kIsWide = Dim == kWideDim;
  // Whether rows may not be whole chunks. Only the wide variant takes both kinds.
  static constexpr bool kMayMovePieces = MovesPieces || kIsWide;
  // The narrowest has no registers for it.
  static constexpr bool kWritesE4m3 = !kMayMovePieces && Dim > 32;
};

// The keys that some of `queries` see.
RAPT_SHARED core::Range seen_by_any(const core::Corner& corner, core::Range queries) {
  if (queries.empty()) return {};
  const core::Range keys{corner.seen_by(queries.begin).begin, corner.seen_by(queries.end - 1).end};
  return keys.empty() ? core::Range{} : keys;
}

RAPT_SHARED core::Range seen_by_all(const core::Corner& corner, core::Range queries) {
  return {corner.seen_by(queries.end - 1).begin, corner.seen_by(queries.begin).end};
}

// Whether the mask has contiguous rows, and is boolean, float32 or of the inputs' type.
RAPT_SHARED bool is_usual_mask(const Job& job) {
  const core::Mask& mask = job.problem.mask;
  return mask.dim_stride == 1 && (job.native_mask || mask.element == core::Element::f32);
}

// What the host must know of a variant to choose the size of its CTAs.
struct Footprint {
  int dim;
  int registers;
  int team_warps;  // that do a matmul together
};

// Where a work tile's rows are in q or out, in pieces from its first.
struct RowSteps {
  uint32_t row = 0;
  uint32_t token = 0;  // what each new token adds to that
  int64_t head_group_bytes = 0;

  RAPT_SHARED int32_t of(const Job& job, int32_t tile_row) const {
    return static_cast<int32_t>(tile_row * row + token_of_row(job, tile_row) * token);
  }
};

// The head groups, divided into runs.
struct Runs {
  uint32_t head_groups = 1;  // in each but the last
  uint32_t count = 1;
};

struct Arguments {
  Job job;                  // its tiling has the size of a work tile
  core::Sequence sequence;  // each of them, under `equal_lengths`
  bool equal_lengths = false;
  bool plain_sums = false;    // kPrefixSums serves the problem, and they are contiguous int32
  bool one_mask_row = false;  // a work tile's rows all have the same contiguous row of the mask
  bool stages_out = false;    // out leaves through shared memory
  int32_t piece_bytes = kChunkBytes;  // rows start and end on multiples of this: 16, 4 or 2
  RowSteps q_steps;
  RowSteps out_steps;

  int32_t key_boxes = 0;  // of the wide variant
  int32_t value_boxes = 0;

  int32_t buffer_keys = 0;  // that shared memory holds
  int32_t stage_keys = 0;   // at most half of those, for a work tile that has more

  // An item is a run of head groups, of a dense query tile or of a whole packed sequence.
  Runs runs;
  uint32_t query_tiles = 1;
  uint32_t items = 0;
  uint32_t items_in_cta = 1;

  // A packed sequence with more queries than this is long. The CTAs from `first_long_cta` divide
  // the long ones between them, and the first `fill_ctas` of those fill the rows of no sequence.
  int32_t most_whole_queries = 0;
  Runs long_runs;
  uint32_t first_long_cta = 0;
  uint32_t long_ctas = 0;
  uint32_t fill_ctas = 0;
};

}  // namespace rapt::cuda::shorts
