// What the code built for one instruction set and one arithmetic offers to the launcher.
#pragma once

#include <cstddef>

#include "core/schedule/schedule.hpp"
#include "cpu/kernels/reading.hpp"

namespace rapt::cpu {

inline constexpr int32_t kCacheLine = 64;
inline constexpr int32_t kTileKeys = 128;
inline constexpr int32_t kMostTileRows = 384;

// How much of the last-level cache the K and V in use may take, for each worker.
inline constexpr int64_t kCacheBytesPerWorker = 1 << 20;

// A row's output is its O accumulator over its row sum, and nothing else is stored.
inline constexpr core::FastPath kOutputOnly{
    "output only", core::kAnyInputTypes | core::kRaggedBatches | core::kBands |
                       core::kScoreModifiers |
                       core::Features{core::Feature::fp8_blocks, core::Feature::num_splits,
                                      core::Feature::batch_invariant}};

// A score depends on its row only through the band, so no row needs a core::RowScorer.
inline constexpr core::FastPath kNoRowScorers{
    "no row scorers",
    core::kAnyInputTypes | core::kRaggedBatches | core::kBands |
        core::Features{core::Feature::fp8_blocks, core::Feature::odd_scale, core::Feature::softcap,
                       core::Feature::sinks, core::Feature::lse, core::Feature::num_splits,
                       core::Feature::batch_invariant}};

// All that a worker needs to know of a call.
struct Job {
  const core::Problem* problem = nullptr;
  core::Tiling tiling;
  int32_t tile_rows = 0;       // the most rows of valid queries in any tile
  int32_t decode_queries = 0;  // sequences with no more queries than this run the decode code
  bool is_cached = false;      // probably, so that prefetching would only cost time
  Reading reading;
  std::byte* partials = nullptr;
  bool output_only = false;     // see kOutputOnly
  bool no_row_scorers = false;  // see kNoRowScorers
};

struct Routines {
  int32_t lanes;
  int32_t panel_rows;  // prefill is fastest on a multiple of this
  Reading reading;
  size_t (*scratch_bytes)(const Job&);
  size_t (*partial_bytes)(const core::Problem&);
  void (*attend)(const Job&, const core::WorkTile&, std::byte* scratch);
  void (*combine)(const Job&, const core::SplitRow&);
};

// Each is defined in builds/, and may run only on a CPU that has its instructions.
extern const Routines kPortableFloat;
extern const Routines kPortableDouble;
extern const Routines kAvx2Float;
extern const Routines kAvx2Double;
extern const Routines kAvx512Float;
extern const Routines kAvx512Double;
extern const Routines kAvx512Pairs;
extern const Routines kNeonFloat;
extern const Routines kNeonDouble;

}  // namespace rapt::cpu
