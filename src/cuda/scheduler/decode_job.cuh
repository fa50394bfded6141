// A decode's job, with the host's decision on how its CTAs and warps divide the work.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/warp.cuh"
#include "cuda/scheduler/fixed_split.hpp"
#include "cuda/scheduler/sequence_splits.hpp"

namespace rapt::cuda {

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
  int32_t load_bytes = 16;      // the widest load that the rows of q, k and v allow
  bool simple_lengths = false;  // see decode_lengths.hpp

  RAPT_DEVICE bool splits_by_sequence() const { return sequence_splits.wanted > 0; }
  // A prefill follows for the longer sequences. It may start only once the lengths are final.
  RAPT_DEVICE bool shares_step() const { return job.problem.served.most < core::kMaxTokens; }
  RAPT_DEVICE int first_row() const { return (warp_id() & ((1 << row_warp_bits) - 1)) * 16; }
  RAPT_DEVICE bool lists_fixups() const {
    return fixup_list != nullptr && groups.rank_of(blockIdx.x) == 0;
  }
  RAPT_DEVICE WorkRange& fixup_entry(int which) const {
    return fixup_list[2 * groups.worker_of(blockIdx.x) + which];
  }
};

}  // namespace rapt::cuda
