// The first step of a call that shares a prefix. It finds the sequences that can share, and writes
// the lengths and pages of the two calls that follow: over the prefix, and over the other keys.
#pragma once

#include "core/ops/prefix_merge.hpp"
#include "core/unowned_rows.hpp"

namespace rapt::core {

// Reading a key once for so many rows is a *pass* over it. Sharing pays by saving passes.
struct PrefixPayoff {
  int32_t row_bits = 0;             // a pass has 2^this rows
  int64_t least_saved = INT64_MIN;  // of passes times keys

  RAPT_SHARED int64_t passes(int64_t rows) const {
    return (rows + (1 << row_bits) - 1) >> row_bits;
  }
};

// Of some sequences, those that see most of the prefix with all their queries.
struct Sharers {
  int32_t keys = kMaxTokens;   // that all of them see
  int32_t leader = INT32_MAX;  // the first
  int32_t queries = 0;         // of the shared call, up to their last
  int64_t passes = 0;          // that they would make by themselves

  RAPT_SHARED Sharers operator+(const Sharers& other) const {
    return {lesser(keys, other.keys), lesser(leader, other.leader), greater(queries, other.queries),
            passes + other.passes};
  }
  RAPT_SHARED bool any() const { return passes > 0; }
};

// How many splits of the prefix give each worker a work tile.
struct PrefixSplitting {
  static constexpr int32_t kKeysInTile = 128;

  int32_t most = 1;
  int32_t tile_queries = 1;
  int32_t query_tiles_in_wave = 1;

  RAPT_SHARED int32_t splits_for(int32_t queries) const {
    return clamp(query_tiles_in_wave / ceil_div(queries, tile_queries), 1, most);
  }
};

struct PrefixPlan {
  Problem problem;
  Integers promised;      // else `most_keys` is the promise
  int32_t most_keys = 0;  // that `pages` has room for
  // Dense queries are the shared call's heads, so that a sequence is one query of it.
  bool queries_as_heads = false;
  PrefixPayoff payoff;
  int32_t fewest_keys = 1;  // that could pay
  PrefixSplitting splitting;

  SharedLengths* lengths = nullptr;
  int32_t* pages = nullptr;
  // The other call drops the shared pages from its table. kv_starts would spare that copy, but
  // would cost decode its fast paths.
  int32_t* own_lengths = nullptr;
  int32_t* own_pages = nullptr;    // in rows of `table_width`
  int64_t* own_offsets = nullptr;  // only if the call has a q_offset
  int32_t table_width = 0;
  bool* shares = nullptr;  // for each query

  // Negative for a bad value.
  RAPT_SHARED int32_t promised_keys() const {
    return promised ? static_cast<int32_t>(clamp<int64_t>(promised[0], -1, most_keys)) : most_keys;
  }

  // One that sees less than half goes by itself, so that it does not shorten the prefix for all.
  RAPT_SHARED Sharers as_sharer(const Sequence& sequence, int32_t promise) const {
    if (sequence.queries == 0 || promise <= 0 || sequence.q_offset < -kMaxTokens) return {};
    const Range seen = sequence.seen_by_all({0, sequence.queries});
    if (seen.begin > 0 || seen.end <= promise / 2) return {};
    const auto first = queries_as_heads ? sequence.index : static_cast<int32_t>(first_of(sequence));
    return {lesser(seen.end, promise), sequence.index,
            first + (queries_as_heads ? 1 : sequence.queries),
            payoff.passes(int64_t{sequence.queries} * problem.group())};
  }

  // The whole batch's sharers with their keys in whole pages, or none if sharing would not pay.
  RAPT_SHARED Sharers if_worthwhile(Sharers all) const {
    all.keys = pages_of(all) * problem.pages.page_size;
    const int64_t rows_of_query =
        problem.group() * (queries_as_heads ? problem.queries.capacity : 1);
    const int64_t saved = all.passes - payoff.passes(all.queries * rows_of_query);
    return all.keys > 0 && saved * all.keys >= payoff.least_saved ? all : Sharers{};
  }

  // What is written once for the batch.
  RAPT_SHARED void write_shared(const Sharers& all, ThreadSlice thread) const {
    write_splits(all, thread);
    copy_entries(all.leader, {0, pages_of(all)}, pages, thread);
    if (is_packed()) mark(leading_gap(problem), false, thread);
  }

  // A sequence's part of a step that has no prefix worth a look. Most steps of a server are such,
  // so this reads no more than it copies.
  RAPT_SHARED bool passes_through(int32_t promise) const {
    return promise >= 0 && promise < fewest_keys && problem.bottom_right;
  }
  RAPT_SHARED void pass_through(int32_t index, ThreadSlice thread) const {
    const int64_t given = problem.keys.lens[index];
    const bool valid = lies_in(given, 0, lesser<int64_t>(problem.keys.capacity, kMaxTokens));
    const int32_t keys = valid ? static_cast<int32_t>(given) : -1;
    if (thread.index == 0) own_lengths[index] = keys;
    copy_entries(index, pages_holding(problem.pages, {0, keys}),
                 own_pages + int64_t{index} * table_width, thread);
    if (index == 0) write_splits({}, thread);
  }

  // Whether this thread finds that a sharer does not hold the prefix in the leader's pages.
  RAPT_SHARED bool finds_other_page(const Sharers& all, int32_t index, ThreadSlice thread) const {
    const int64_t count = pages_of(all);
    bool found = false;
    for (int64_t first = thread.index; first < count; first += int64_t{kInFlight} * thread.count) {
      for (int64_t step = 0; step < kInFlight; ++step) {
        const auto page = static_cast<int32_t>(lesser(first + step * thread.count, count - 1));
        found |=
            page_entry(problem.pages, index, page) != page_entry(problem.pages, all.leader, page);
      }
    }
    return found;
  }

  // `shared_keys` is 0 for a sequence that goes by itself, and -1 poisons it.
  RAPT_SHARED void write_own(const Sequence& sequence, TokensBefore before, int32_t shared_keys,
                             ThreadSlice thread) const {
    const int32_t index = sequence.index;
    const int32_t dropped = greater(shared_keys, 0);
    if (thread.index == 0) {
      const bool valid = shared_keys >= 0 && !sequence.invalid();
      own_lengths[index] = valid ? static_cast<int32_t>(problem.keys.lens[index]) - dropped : -1;
      if (!problem.bottom_right) own_offsets[index] = sequence.q_offset - dropped;
    }
    const Range own = pages_holding(problem.pages, intersect(sequence.keys, {dropped, kMaxTokens}));
    if (!own.empty()) {
      int32_t* row = own_pages + int64_t{index} * table_width;
      copy_entries(index, own, row + (dropped > 0 ? 0 : own.begin), thread);
    }
    const int64_t first = first_of(sequence);
    const int64_t sharing_end = first + (shared_keys > 0 ? sequence.queries : 0);
    mark({first, sharing_end}, true, thread);
    mark({sharing_end, first + sequence.rows}, false, thread);
    if (is_packed()) mark(gap_after(problem, sequence.index, before), false, thread);
  }

  // The whole step for a run of sequences, once the batch's sharers are known. `in_any` says
  // whether any of the slice's threads has true.
  template <class InAny>
  RAPT_SHARED void write_sequences(Range run, TokensBefore before, const Sharers& all,
                                   int32_t promise, ThreadSlice thread, const InAny& in_any) const {
    RAPT_NO_UNROLL
    for (int32_t index = run.begin; index < run.end; ++index) {
      const Sequence sequence = find_sequence(problem, index, before);
      const bool joins = all.any() && as_sharer(sequence, promise).any() &&
                         !in_any(finds_other_page(all, index, thread));
      write_own(sequence, before, promise < 0 ? -1 : joins ? all.keys : 0, thread);
      before = step_past(problem, index, before);
    }
  }

  RAPT_SHARED Sharers sharers_in(Range run, TokensBefore before, int32_t promise) const {
    Sharers sharers;
    RAPT_NO_UNROLL
    for (int32_t index = run.begin; index < run.end; ++index) {
      sharers = sharers + as_sharer(find_sequence(problem, index, before), promise);
      before = step_past(problem, index, before);
    }
    return sharers;
  }

 private:
  static constexpr int kInFlight = 4;  // of a thread's reads of the page table

  RAPT_SHARED bool is_packed() const { return problem.queries.storage == Storage::packed; }

  // A sequence's first query among all of the batch.
  RAPT_SHARED int64_t first_of(const Sequence& sequence) const {
    return is_packed() ? sequence.first_query_row : sequence.index * problem.queries.capacity;
  }

  RAPT_SHARED int32_t pages_of(const Sharers& all) const {
    return all.any() ? all.keys / problem.pages.page_size : 0;
  }

  RAPT_SHARED void write_splits(const Sharers& all, ThreadSlice thread) const {
    int32_t splits = 0;
    int32_t each = 0;
    if (all.any()) {
      const int32_t tiles = ceil_div(all.keys, PrefixSplitting::kKeysInTile);
      const int32_t tiles_each = ceil_div(tiles, splitting.splits_for(all.queries));
      splits = ceil_div(tiles, tiles_each);
      each = splits > 1 ? tiles_each * PrefixSplitting::kKeysInTile : all.keys;
    }
    if (thread.index == 0) lengths->splits = splits, lengths->first_query = 0;
    RAPT_NO_UNROLL
    for (int32_t split = thread.index; split < splitting.most; split += thread.count) {
      const bool is_used = split < splits;
      lengths->queries[split] = is_used ? all.queries : 0;
      lengths->first_keys[split] = is_used ? split * each : 0;
      lengths->end_keys[split] = !is_used ? 0 : split + 1 < splits ? (split + 1) * each : all.keys;
    }
  }

  // An entry that names no page of the pool stays bad, as -1.
  RAPT_SHARED void copy_entries(int32_t index, Range some, int32_t* to, ThreadSlice thread) const {
    RAPT_NO_UNROLL
    for (int64_t first = thread.index; first < some.size();
         first += int64_t{kInFlight} * thread.count) {
      int64_t entries[kInFlight];  // NOLINT(modernize-avoid-c-arrays): device code indexes it
      for (int64_t step = 0; step < kInFlight; ++step) {
        const auto page = lesser<int64_t>(some.begin + first + step * thread.count, some.end - 1);
        entries[step] = page_entry(problem.pages, index, static_cast<int32_t>(page));
      }
      for (int64_t step = 0; step < kInFlight; ++step) {
        const int64_t at = first + step * thread.count;
        const bool good = is_in_pool(problem.pages, entries[step]);
        if (at < some.size()) to[at] = good ? static_cast<int32_t>(entries[step]) : -1;
      }
    }
  }

  RAPT_SHARED void mark(RowGap queries, bool is_shared, ThreadSlice thread) const {
    RAPT_NO_UNROLL
    for (int64_t query = queries.begin + thread.index; query < queries.end; query += thread.count)
      shares[query] = is_shared;
  }
};

}  // namespace rapt::core
