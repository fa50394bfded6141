// A thread of decode reading the lengths of a run of sequences, and counting their work.
#pragma once

#include "core/unowned_rows.hpp"
#include "cuda/scheduler/batch_scan.cuh"
#include "cuda/scheduler/decode_job.cuh"
#include "cuda/scheduler/decode_lengths.hpp"

namespace rapt::cuda {

// One of some integers, or `absent` if there are none, in two halves that nothing waits for yet.
// Word is volatile to read past the L1, which must keep nothing from before the earlier kernels
// have ended.
template <class Word>
RAPT_DEVICE uint2 load_halves(const core::Integers& values, uint32_t index, int64_t absent) {
  const auto* words =
      static_cast<const Word*>(values.data) + index * (values.stride << values.wide);
  uint2 halves{static_cast<uint32_t>(absent), 0};
  if (values) halves.x = words[0];
  if (values.wide) halves.y = words[1];
  return halves;
}

RAPT_DEVICE uint32_t narrowed(uint2 halves) { return halves.y == 0 ? halves.x : UINT32_MAX; }

template <class Word>
RAPT_DEVICE SimpleLengths read_simple_lengths(const core::Problem& problem, uint32_t index) {
  const core::Tokens& queries = problem.queries;
  const uint2 keys = load_halves<Word>(problem.keys.lens, index, problem.keys.capacity);
  const uint2 first_row = load_halves<Word>(queries.offsets, index, 0);
  const uint2 end_row = load_halves<Word>(queries.offsets, index + 1, queries.capacity);
  return {narrowed(first_row), narrowed(end_row), narrowed(keys)};
}

// Where the batch's packed rows begin and end, once a CTA has read valid simple lengths.
struct OwnedRows {
  uint32_t begin;
  uint32_t end;
};

RAPT_DEVICE void note_owned_rows(const core::Problem& problem, int32_t index,
                                 const SimpleLengths& lengths) {
  if (index == 0) in_shared_memory<OwnedRows>().begin = lengths.first_row;
  if (index == problem.batch - 1) in_shared_memory<OwnedRows>().end = lengths.end_row;
}

// What a thread's sequences add to the line of KV blocks, or of per-sequence splits.
template <int Threads, int Keys>
struct RunOfSequences {
  // These two stand in `longest`, so that one reduction over the batch finds them too.
  static constexpr uint32_t kSeveralTiles = UINT32_MAX - 1;
  static constexpr uint32_t kInvalid = UINT32_MAX;

  core::Sequence last;
  KvBlocks of_last;
  uint32_t count = 0;
  uint32_t longest = 0;  // the KV blocks of the longest output tile

  // A thread past the batch has the last sequence's lengths, and adds nothing.
  RAPT_DEVICE void add_simple(const DecodeJob& decode, int32_t index, SimpleLengths lengths,
                              bool exists) {
    const core::Problem& problem = decode.job.problem;
    add(decode, lengths.as_sequence(problem, index), exists);
    if (!lengths.are_valid(problem)) longest = kInvalid;
    note_owned_rows(problem, index, lengths);
  }

  RAPT_DEVICE void read_simple(const DecodeJob& decode, core::Range run) {
#pragma unroll 1
    for (int index = run.begin; index < run.end; ++index)
      add_simple(decode, index, read_simple_lengths<uint32_t>(decode.job.problem, index), true);
  }

  // The whole CTA calls this, with the TokensBefore of thread 0's run. Returns the thread's own.
  RAPT_DEVICE core::TokensBefore read_any(const DecodeJob& decode, core::Range run,
                                          core::TokensBefore before_all) {
    const core::Problem& problem = decode.job.problem;
    const auto before_run = core::join(problem, before_all, tokens_before<Threads>(problem, run));
    core::TokensBefore before = before_run;
#pragma unroll 1
    for (int index = run.begin; index < run.end; ++index) {
      add(decode, core::find_sequence(problem, index, before), true);
      before = core::step_past(problem, index, before);
    }
    return before_run;
  }

 private:
  RAPT_DEVICE void add(const DecodeJob& decode, const core::Sequence& sequence, bool exists) {
    const core::Tiling tiling = tiling_with<Keys>(decode.job);
    KvBlocks blocks = StreamKCursor<>::blocks_of(sequence, tiling, decode.groups);
    longest = max(longest, blocks.query_tiles > 1 ? kSeveralTiles : blocks.per_tile);
    if (decode.weighs_tiles)
      blocks = StreamKCursor<kTileCost>::blocks_of(sequence, tiling, decode.groups);
    if (decode.splits_by_sequence())
      blocks = decode.sequence_splits.in_line(sequence, blocks, tiling, decode.groups);
    count += exists ? blocks.count : 0;
    last = sequence, of_last = blocks;
  }
};

}  // namespace rapt::cuda
