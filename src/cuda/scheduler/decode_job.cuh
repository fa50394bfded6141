// A decode's job, with the host's decision on how its CTAs and warps divide the work.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/warp.cuh"
#include "cuda/scheduler/fixed_split.hpp"
#include "cuda/scheduler/sequence_splits.hpp"

namespace rapt::cuda {

// What starting and finishing a work range costs a CTA, in KV blocks.
inline constexpr uint32_t kTileCost = 3;

// A prefill follows for the longer sequences. It may start only once the lengths are final.
RAPT_DEVICE bool shares_step(const core::Problem& problem) {
  return problem.served.most < core::kMaxTokens;
}

// The address after the last element of each input.
struct InputEnds {
  uintptr_t q = 0;
  uintptr_t k = 0;
  uintptr_t v = 0;
};

struct DecodeJob {
  Job job;
  CtaGroups groups;
  FixedSplit fixed_split;  // if it is set, it replaces stream-K wherever the lengths suit it
  SequenceSplits sequence_splits;  // if they are set, they replace both
  // If set, each worker lists its split work ranges here, two at most, for the fix-up kernel.
  // Otherwise the CTA that finishes an output tile last does the fix-up.
  WorkRange* fixup_list = nullptr;
  // 2^this warps of a CTA lie side by side along the rows. The rest divide the keys.
  int32_t row_warp_bits = 0;
  bool narrow_loads = false;    // some rows of q, k or v do not suit aligned loads of 16 bytes
  bool simple_lengths = false;  // see decode_lengths.hpp
  // Stream-K counts kTileCost for each output tile, since a CTA group may have many short ones.
  bool weighs_tiles = false;
  // The output tiles are short, and the launch has a CTA group for each, beyond `groups` if need
  // be. Stream-K takes over if a sequence has a bad length or several query tiles.
  bool takes_whole_tiles = false;
  InputEnds ends;  // for narrow loads

  RAPT_DEVICE bool splits_by_sequence() const { return sequence_splits.wanted > 0; }
  RAPT_DEVICE int first_row() const { return (warp_id() & ((1 << row_warp_bits) - 1)) * 16; }
  RAPT_DEVICE bool lists_fixups() const {
    return fixup_list != nullptr && groups.rank_of(blockIdx.x) == 0;
  }
  RAPT_DEVICE WorkRange& fixup_entry(int which) const {
    return fixup_list[2 * groups.worker_of(blockIdx.x) + which];
  }
};

}  // namespace rapt::cuda
