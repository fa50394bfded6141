// What the scheduler needs to know of a batch: its sequences, its work, and the code that suits it.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/routines.hpp"

namespace rapt::cpu {

inline constexpr int32_t kMostKeysPerPromptQuery = 16;

// Reading a key costs about as much as this many rows' arithmetic on it.
inline constexpr int32_t kRowsPerRead = 6;

// Starting and finishing a row costs about as much as this many of its keys.
inline constexpr int32_t kKeysPerRow = 32;

// How many keys a tile walks, if its queries may see those of `seen`.
inline int32_t keys_walked(const core::Problem& problem, core::Range seen) {
  return problem.lists && !seen.empty() ? core::listed_keys(problem.lists) : seen.size();
}

// The multiply-adds of one row with one key.
inline int32_t pair_dims(const core::Problem& problem) {
  return problem.qk_dim + qv_dims(problem) + problem.v_dim;
}

struct Longest {
  int32_t queries = 0;  // that share their keys
  int32_t keys = 0;

  void include(const core::Problem& problem, const core::Sequence& sequence) {
    queries = std::max(queries, std::min(sequence.queries, queries_per_list(problem)));
    keys = std::max(keys, keys_walked(problem, sequence.keys));
  }

  // A prompt's keys have just been made, while those of a few queries come from a KV cache.
  [[nodiscard]] bool is_prompt() const {
    return keys <= int64_t{kMostKeysPerPromptQuery} * queries;
  }
};

struct Batch {
  std::vector<core::Run> runs;
  Longest longest;
};

Batch find_batch(const core::Problem& problem, bool equal_lengths);

// Up to this many queries of a sequence, the decode code is the faster.
int32_t decode_queries(const core::Problem& problem, const Routines& routines, Longest longest);

// Whether every sequence has so few rows for each KV head that the decode code is the faster. It
// reads no list or range, which may have no memory in a call that is only explained.
bool suits_decode(const core::Problem& problem, const Routines& routines);

// Whether the sequences are short enough for kTiny.
bool is_tiny(const core::Problem& problem, Longest longest);

bool is_cached(const core::Problem& problem, Longest longest, int workers);

int count_workers(const core::Problem& problem, const Routines& routines, const Batch& batch,
                  int threads);

}  // namespace rapt::cpu
