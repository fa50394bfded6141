// What the code built for one instruction set and one arithmetic offers to the launcher.
#pragma once

#include <cstddef>

#include "core/schedule/schedule.hpp"
#include "cpu/kernels/reading.hpp"

namespace rapt::cpu {

inline constexpr int32_t kCacheLine = 64;
inline constexpr int32_t kTileKeys = 128;
inline constexpr int32_t kMostTileRows = 384;
inline constexpr int32_t kTinyKeys = 64;

// How much of the last-level cache the K and V in use may take, for each worker.
inline constexpr int64_t kCacheBytesPerWorker = 1 << 20;

// A row's output is its O accumulator over its row sum, and nothing else is stored.
inline constexpr core::FastPath kOutputOnly{
    "output only",
    core::kAnyInputTypes | core::kRaggedBatches | core::kBands | core::kScoreModifiers |
        core::Features{core::Feature::fp8_blocks, core::Feature::qv, core::Feature::indices,
                       core::Feature::key_ranges, core::Feature::num_splits,
                       core::Feature::batch_invariant, core::Feature::quantized_out}};

// A score depends on its row only through the band, so no row needs a core::RowScorer.
inline constexpr core::FastPath kNoRowScorers{
    "no row scorers",
    core::kAnyInputTypes | core::kRaggedBatches | core::kBands |
        core::Features{core::Feature::fp8_blocks, core::Feature::odd_scale, core::Feature::softcap,
                       core::Feature::qv, core::Feature::sinks, core::Feature::lse,
                       core::Feature::num_splits, core::Feature::batch_invariant,
                       core::Feature::quantized_out}};

// Sequences of a few rows and at most kTinyKeys keys need no main loop: see kernels/tiny.hpp.
inline constexpr core::FastPath kTiny{
    "tiny", core::kHalfTypes | core::kWideTypes | core::kRaggedBatches | core::kBands |
                core::Features{core::Feature::odd_scale, core::Feature::mask, core::Feature::sinks,
                               core::Feature::lse, core::Feature::quantized_out}};

RAPT_SHARED int32_t qv_dims(const core::Problem& problem) {
  return problem.has_qv() ? problem.v_dim : 0;
}

// The most queries that a tile may hold, since they must share a list.
RAPT_SHARED int32_t queries_per_list(const core::Problem& problem) {
  const core::KeyLists& lists = problem.lists;
  return lists && !core::has_one_list_for_all(problem) ? lists.rows : core::kMaxTokens;
}

// All that a worker needs to know of a call.
struct Job {
  const core::Problem* problem = nullptr;
  core::Tiling tiling;
  int32_t tile_rows = 0;       // the most rows of valid queries in any tile
  int32_t decode_queries = 0;  // the decode code runs up to this many queries of a sequence or list
  bool is_cached = false;      // probably, so that prefetching would only cost time
  Reading reading;
  std::byte* partials = nullptr;
  bool output_only = false;     // see kOutputOnly
  bool no_row_scorers = false;  // see kNoRowScorers
  bool is_tiny = false;         // see kTiny
  bool v_inside_k = false;

  [[nodiscard]] RAPT_SHARED bool decodes(const core::Sequence& sequence) const {
    return core::lesser(sequence.queries, queries_per_list(*problem)) <= decode_queries;
  }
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
