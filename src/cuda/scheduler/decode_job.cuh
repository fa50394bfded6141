// A decode's job, with the host's decision on how its CTAs and warps divide the work.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/warp.cuh"
#include "cuda/scheduler/fixed_split.hpp"

namespace rapt::cuda {

struct DecodeJob {
  Job job;
  CtaGroups groups;        // with none, the CTAs follow the planned schedule in job.schedule
  FixedSplit fixed_split;  // if it is set, it replaces stream-K wherever the lengths suit it
  // If set, each worker lists its split work ranges here, two at most, for the fix-up kernel.
  // Otherwise the CTA that finishes an output tile last does the fix-up.
  WorkRange* fixup_list = nullptr;
  // 2^this warps of a CTA lie side by side along the rows. The rest divide the keys.
  int32_t row_warp_bits = 0;
  // core::kKeyLengthsOnly serves the problem, and a CTA has a thread for each sequence.
  bool key_lengths_only = false;

  RAPT_DEVICE bool schedules_itself() const { return groups.count > 0; }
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
