// Stream-K inside the attention launch: each CTA reads the lengths and finds its own work ranges.
#pragma once

#include "cuda/job.hpp"
#include "cuda/scheduler/batch_scan.cuh"
#include "cuda/scheduler/stream_k.hpp"

namespace rapt::cuda {

// The whole CTA counts the batch's KV blocks, a run of sequences to each thread. One thread at most
// has the run that holds the first block of CTA number `cta`. It sets `cursor`, and returns true.
// with_lengths(count) calls count(problem), where the lengths may be constants of the thread's own.
template <int Threads, class Cursor, class WithLengths>
RAPT_DEVICE bool start_stream_k(Cursor& cursor, int32_t batch, const core::Tiling& tiling,
                                const CtaGroups& groups, uint32_t cta, WithLengths with_lengths) {
  const core::Range mine = sequences_of_thread<Threads>(batch);
  Cursor place;
  uint32_t blocks = 0;
  with_lengths([&](const core::Problem& as_read) {
    core::TokensBefore before = place.before = tokens_before<Threads>(as_read, mine);
#pragma unroll 1
    for (int index = mine.begin; index < mine.end; ++index) {
      const core::Sequence sequence = core::find_sequence(as_read, index, before);
      const KvBlocks own = Cursor::blocks_of(sequence, tiling, groups);
      if (index == mine.begin) place.sequence = sequence, place.blocks = own;
      blocks += own.count;
      before = core::step_past(as_read, index, before);
    }
  });
  uint32_t total = blocks;
  if (batch > 1) place.sequence_begin = scan_cta<Threads>(blocks, total);
  place.start(total, groups, cta);
  const bool holds = place.block - place.sequence_begin < blocks;
  if (holds) cursor = place;
  return holds;
}

}  // namespace rapt::cuda
