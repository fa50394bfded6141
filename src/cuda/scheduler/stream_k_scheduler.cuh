// Stream-K inside the attention launch: each CTA reads the lengths and finds its own work ranges.
#pragma once

#include "cuda/scheduler/batch_scan.cuh"
#include "cuda/scheduler/decode_job.cuh"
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

// As decode uses it.
template <int Threads, int Keys>
class StreamKScheduler {
 public:
  // Under key_lengths_only, `own_keys` is the key length of the thread's sequence.
  static RAPT_DEVICE bool start(const DecodeJob& decode, int32_t own_keys) {
    const core::Problem& problem = decode.job.problem;
    return start_stream_k<Threads>(cursor(), problem.batch, tiling_with<Keys>(decode.job),
                                   decode.groups, blockIdx.x, [&](auto count) {
                                     decode.key_lengths_only
                                         ? count(core::with_key_length(problem, own_keys))
                                         : count(problem);
                                   });
  }

  // One thread calls this. Puts the next range, if there is one, in the CTA's WorkRange.
  static RAPT_DEVICE bool next(const DecodeJob& decode) {
    const Job& job = decode.job;
    StreamKCursor<> place = cursor();
    const bool more = !place.done();
    if (more) {
      in_shared_memory<WorkRange>() =
          place.next(job.problem, tiling_with<Keys>(job), decode.groups, blockIdx.x);
      cursor() = place;
    }
    return more;
  }

 private:
  static RAPT_DEVICE StreamKCursor<>& cursor() { return in_shared_memory<StreamKCursor<>>(); }
};

}  // namespace rapt::cuda
