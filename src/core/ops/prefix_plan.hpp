// The first step of a call that shares a prefix. It finds the sequences that can share, and writes
// the lengths of the two calls that follow: one over the prefix, and one over each sequence's rest.
#pragma once

#include "core/ops/prefix_merge.hpp"
#include "core/unowned_rows.hpp"

namespace rapt::core {

// Reading a key once for so many rows is a *pass* over it. Sharing pays by saving passes.
struct PrefixPayoff {
  int32_t pass_rows = 1;
  int64_t least_saved = INT64_MIN;  // of passes times keys

  RAPT_SHARED int64_t passes(int64_t rows) const { return ceil_div<int64_t>(rows, pass_rows); }
};

// Of some sequences, those that see most of the prefix with all their queries.
struct Sharers {
  int32_t keys = kMaxTokens;     // that all of them see
  int32_t leader = INT32_MAX;    // the first
  Range queries{kMaxTokens, 0};  // from their first to their last, in the shared call
  int64_t passes = 0;            // that they would make by themselves

  RAPT_SHARED Sharers operator+(const Sharers& other) const {
    return {lesser(keys, other.keys),
            lesser(leader, other.leader),
            {lesser(queries.begin, other.queries.begin), greater(queries.end, other.queries.end)},
            passes + other.passes};
  }
  RAPT_SHARED bool any() const { return passes > 0; }
};

// The lengths of the call over the prefix, which has one packed sequence.
struct SharedLengths {
  Range queries;
  int32_t keys = 0;
};

struct PrefixPlan {
  Problem problem;
  Integers promised;      // else `most_keys` is the promise
  int32_t most_keys = 0;  // that `pages` has room for
  // Dense queries are the shared call's heads, so that a sequence is one query of it.
  bool queries_as_heads = false;
  PrefixPayoff payoff;

  SharedLengths* lengths = nullptr;
  int32_t* pages = nullptr;
  int32_t* kv_starts = nullptr;
  PrefixParts* parts_of_query = nullptr;

  // Negative for a bad value.
  RAPT_SHARED int32_t promised_keys() const {
    return promised ? static_cast<int32_t>(clamp<int64_t>(promised[0], -1, most_keys)) : most_keys;
  }

  // One that sees less than half goes by itself, so that it does not shorten the prefix for all.
  RAPT_SHARED Sharers as_sharer(const Sequence& sequence, int32_t promise) const {
    if (sequence.queries == 0 || promise <= 0) return {};
    const Range seen = sequence.seen_by_all({0, sequence.queries});
    if (seen.begin > 0 || seen.end <= promise / 2) return {};
    const auto first = queries_as_heads ? sequence.index : static_cast<int32_t>(first_of(sequence));
    return {lesser(seen.end, promise),
            sequence.index,
            {first, first + (queries_as_heads ? 1 : sequence.queries)},
            payoff.passes(int64_t{sequence.queries} * problem.group())};
  }

  // The whole batch's sharers, or none if sharing would not pay.
  RAPT_SHARED Sharers if_worthwhile(const Sharers& all) const {
    const int64_t rows_of_query =
        problem.group() * (queries_as_heads ? problem.queries.capacity : 1);
    const int64_t saved = all.passes - payoff.passes(all.queries.size() * rows_of_query);
    return all.any() && saved * all.keys >= payoff.least_saved ? all : Sharers{};
  }

  // What is written once for the batch.
  RAPT_SHARED void write_shared(const Sharers& all, ThreadSlice thread) const {
    if (thread.index == 0)
      *lengths = all.any() ? SharedLengths{all.queries, all.keys} : SharedLengths{};
    for (int64_t page = thread.index; page < pages_of(all); page += thread.count) {
      const int64_t entry = page_entry(problem.pages, all.leader, static_cast<int32_t>(page));
      pages[page] = is_in_pool(problem.pages, entry) ? static_cast<int32_t>(entry) : -1;
    }
    if (is_packed()) mark(leading_gap(problem), PrefixParts::none, thread);
  }

  // Whether this thread finds that a sharer does not hold the prefix in the leader's pages.
  RAPT_SHARED bool finds_other_page(const Sharers& all, int32_t index, ThreadSlice thread) const {
    constexpr int kInFlight = 4;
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
    if (thread.index == 0) {
      const int64_t given = problem.kv_starts ? problem.kv_starts[sequence.index] : 0;
      kv_starts[sequence.index] = shared_keys != 0
                                      ? shared_keys
                                      : static_cast<int32_t>(clamp<int64_t>(given, -1, kMaxTokens));
    }
    const int64_t first = first_of(sequence);
    const int64_t sharing_end = first + (shared_keys > 0 ? sequence.queries : 0);
    mark({first, sharing_end}, PrefixParts::both, thread);
    mark({sharing_end, first + sequence.rows}, PrefixParts::own, thread);
    if (is_packed()) mark(gap_after(problem, sequence.index, before), PrefixParts::none, thread);
  }

  // The whole step for a run of sequences, once the batch's sharers are known. `in_any` says
  // whether any of the slice's threads has true.
  template <class InAny>
  RAPT_SHARED void write_sequences(Range run, TokensBefore before, const Sharers& all,
                                   int32_t promise, ThreadSlice thread, const InAny& in_any) const {
    RAPT_NO_UNROLL
    for (int32_t index = run.begin; index < run.end; ++index) {
      const Sequence sequence = find_sequence(problem, index, before);
      const bool shares = all.any() && as_sharer(sequence, promise).any() &&
                          !in_any(finds_other_page(all, index, thread));
      write_own(sequence, before, promise < 0 ? -1 : shares ? all.keys : 0, thread);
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
  RAPT_SHARED bool is_packed() const { return problem.queries.storage == Storage::packed; }

  // A sequence's first query among all of the batch.
  RAPT_SHARED int64_t first_of(const Sequence& sequence) const {
    return is_packed() ? sequence.first_query_row : sequence.index * problem.queries.capacity;
  }

  RAPT_SHARED int32_t pages_of(const Sharers& all) const {
    return all.any() ? pages_holding(problem.pages, {0, all.keys}).end : 0;
  }

  RAPT_SHARED void mark(RowGap queries, PrefixParts parts, ThreadSlice thread) const {
    RAPT_NO_UNROLL
    for (int64_t query = queries.begin + thread.index; query < queries.end; query += thread.count)
      parts_of_query[query] = parts;
  }
};

}  // namespace rapt::core
