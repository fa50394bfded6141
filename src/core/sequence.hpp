// One sequence of a problem: where its tokens are, and which keys each query sees.
// Whatever the length tensors and the page table hold, everything here stays inside the buffers,
// and no two sequences own the same row.
#pragma once

#include "core/problem.hpp"

namespace rapt::core {

// For each packed side, the row before which a sequence cannot start: the sum of the earlier
// lengths, or the largest earlier prefix sum. After a bad length the sum lies past the capacity.
struct TokensBefore {
  int64_t queries = 0;
  int64_t keys = 0;
};

// What sequence `index` adds to TokensBefore.
RAPT_SHARED TokensBefore tokens_of(const Problem& problem, int32_t index) {
  const auto of_side = [index](const Tokens& tokens) -> int64_t {
    if (tokens.storage != Storage::packed) return 0;
    const int64_t value = tokens.offsets ? tokens.offsets[index] : tokens.lens[index];
    if (lies_in(value, 0, tokens.capacity)) return value;
    return tokens.offsets ? 0 : tokens.capacity + 1;
  };
  return {of_side(problem.queries), of_side(problem.keys)};
}

// Associative, so that a CTA can scan with it.
RAPT_SHARED TokensBefore join(const Problem& problem, TokensBefore first, TokensBefore second) {
  const auto of_side = [](const Tokens& tokens, int64_t a, int64_t b) {
    return tokens.offsets ? greater(a, b) : lesser(a + b, tokens.capacity + 1);
  };
  return {of_side(problem.queries, first.queries, second.queries),
          of_side(problem.keys, first.keys, second.keys)};
}

// The TokensBefore of the sequence after `index`.
RAPT_SHARED TokensBefore step_past(const Problem& problem, int32_t index, TokensBefore before) {
  return join(problem, before, tokens_of(problem, index));
}

// A sequence's rows on one side. An invalid span has all the rows that may have been meant, and
// that no other sequence owns.
struct Span {
  int64_t first_row = 0;  // in a packed tensor; otherwise 0
  int32_t length = 0;
  bool valid = true;
};

RAPT_SHARED Span find_span(const Tokens& tokens, int32_t index, bool last, int64_t before) {
  int64_t first = 0;
  int64_t end = tokens.capacity;
  bool valid = true;
  if (tokens.storage == Storage::packed && tokens.offsets) {
    const int64_t own = tokens.offsets[index];
    const int64_t next = tokens.offsets[index + 1];
    const bool starts = lies_in(own, before, tokens.capacity);
    first = starts ? own : before;
    const bool ends = lies_in(next, first, tokens.capacity);
    end = ends ? next : last ? end : first;
    valid = starts && ends;
  } else if (tokens.storage == Storage::packed) {
    valid = before <= end;
    first = lesser(before, end);
  }
  const int64_t room = lesser<int64_t>(end - first, kMaxTokens);
  const int64_t length = tokens.lens ? tokens.lens[index] : end - first;
  valid = valid && lies_in(length, 0, room);
  return {first, static_cast<int32_t>(valid ? length : room), valid};
}

// A sequence's visibility counted from one query and one key, in numbers that cannot overflow. It
// is exact for kReach queries and keys from there.
struct Corner {
  static constexpr int32_t kReach = 1 << 20;

  Range band;
  Range keys;

  RAPT_SHARED Range seen_by(int32_t query) const {
    return {greater(query + band.begin, keys.begin), lesser(query + band.end, keys.end)};
  }
};

struct Sequence {
  int64_t first_query_row = 0;
  int64_t first_key_row = 0;
  int64_t q_offset = 0;
  int32_t index = 0;
  int32_t rows = 0;        // queries that get a result, which includes a dense tensor's padding
  int32_t queries = 0;     // of those, how many may see a key
  Range keys;              // valid keys that some query's window reaches: no others may be read
  int32_t band_begin = 0;  // query i sees keys from i + band_begin up to, not including,
  int32_t band_end = 0;    // i + band_end
  // Added to each row sum. It is NaN where a value in device memory is one that the host would have
  // refused, which makes the sequence's output and LSE NaN.
  float poison = 0;

  RAPT_SHARED bool invalid() const { return poison != 0; }

  // The keys that some query in `some` sees, the mask aside.
  RAPT_SHARED Range seen_by_any(Range some) const {
    some.end = lesser(some.end, queries);
    return some.empty() ? Range{} : between(some.begin, some.end - 1);
  }

  // The keys that every query in `some` sees, the mask aside. `some` is not empty.
  RAPT_SHARED Range seen_by_all(Range some) const {
    return some.end > queries ? Range{} : between(some.end - 1, some.begin);
  }

  RAPT_SHARED Range seen_by(int32_t query) const {
    return query >= queries ? Range{} : between(query, query);
  }

  RAPT_SHARED Corner corner(int32_t first_query, int32_t first_key) const {
    const int64_t shift = first_query - first_key;
    constexpr int64_t kFar = Corner::kReach;
    return {{static_cast<int32_t>(clamp(band_begin + shift, -kFar, kFar)),
             static_cast<int32_t>(clamp(band_end + shift, -kFar, kFar))},
            {keys.begin - first_key, keys.end - first_key}};
  }

 private:
  RAPT_SHARED Range between(int64_t query_for_begin, int64_t query_for_end) const {
    const auto begin = clamp<int64_t>(query_for_begin + band_begin, keys.begin, keys.end);
    const auto end = clamp<int64_t>(query_for_end + band_end, begin, keys.end);
    return {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
  }
};

RAPT_SHARED Sequence find_sequence(const Problem& problem, int32_t index, TokensBefore before) {
  const bool last = index + 1 == problem.batch;
  const Span queries = find_span(problem.queries, index, last, before.queries);
  const Span keys = find_span(problem.keys, index, last, before.keys);
  const int64_t start = problem.kv_starts ? problem.kv_starts[index] : 0;
  int64_t offset = problem.q_offsets ? problem.q_offsets[index] : problem.q_offset;
  const bool placed =
      !problem.q_offsets || lies_in(offset, problem.least_q_offset, problem.most_q_offset);
  if (problem.bottom_right) offset = keys.length - queries.length;
  const bool covered = queries.length <= problem.mask.queries && keys.length <= problem.mask.keys;
  const bool valid =
      queries.valid && keys.valid && start >= 0 && placed && (covered || problem.mask.hides_beyond);

  Sequence sequence;
  sequence.first_query_row = queries.first_row;
  sequence.first_key_row = keys.first_row;
  sequence.q_offset = offset = clamp(offset, -kOpenWindow / 2, kOpenWindow / 2);
  sequence.index = index;
  sequence.rows = problem.queries.storage == Storage::dense
                      ? static_cast<int32_t>(problem.queries.capacity)
                      : queries.length;
  const bool served = problem.served.contains(queries.length);
  if (!served) sequence.rows = 0;
  sequence.poison = valid ? 0 : NAN;
  sequence.queries = valid && served ? lesser(queries.length, problem.mask.queries) : 0;
  sequence.keys.end = lesser(keys.length, problem.mask.keys);
  sequence.keys.begin = static_cast<int32_t>(clamp<int64_t>(start, 0, sequence.keys.end));
  sequence.band_begin =
      static_cast<int32_t>(clamp<int64_t>(offset - problem.left, -kMaxTokens, kMaxTokens));
  sequence.band_end =
      static_cast<int32_t>(clamp<int64_t>(offset + problem.right + 1, -kMaxTokens, kMaxTokens));
  sequence.keys = sequence.seen_by_any({0, sequence.queries});
  return sequence;
}

// The element offset of a query's row in q, out or lse.
RAPT_SHARED int64_t query_offset(const View& view, const Sequence& sequence, int32_t head,
                                 int32_t query) {
  return view.offset(sequence.index, head, sequence.first_query_row + query);
}

// The raw table entry for a sequence's page number `page`.
RAPT_SHARED int64_t page_entry(const PageTable& pages, int32_t sequence, int32_t page) {
  return pages.entries.at_offset(sequence * pages.sequence_stride + page * pages.entries.stride);
}

// The pages that hold some of a sequence's keys. The entries of no others matter.
RAPT_SHARED Range pages_holding(const PageTable& pages, Range keys) {
  if (keys.empty()) return {};
  const auto page_of = [&](int32_t key) {
    return static_cast<int32_t>(static_cast<uint32_t>(key) /
                                static_cast<uint32_t>(pages.page_size));
  };
  return {page_of(keys.begin), page_of(keys.end - 1) + 1};
}

RAPT_SHARED bool is_in_pool(const PageTable& pages, int64_t entry) {
  return lies_in(entry, 0, pages.pool_pages - 1);
}

// A key's place along the outer and token axes of k and v.
struct KeyPlace {
  int32_t outer = 0;
  int64_t token = 0;
};

// A bad entry gives way to a page of the pool. The GPU kernels poison its sequence separately.
RAPT_SHARED KeyPlace find_page(const PageTable& pages, int32_t sequence, uint32_t key) {
  const auto page = static_cast<int32_t>(key / static_cast<uint32_t>(pages.page_size));
  const auto entry = clamp<int64_t>(page_entry(pages, sequence, page), 0, pages.pool_pages - 1);
  return {static_cast<int32_t>(entry), static_cast<int32_t>(key) - page * pages.page_size};
}

RAPT_SHARED KeyPlace find_key(const Problem& problem, const Sequence& sequence, int32_t key) {
  if (problem.keys.storage == Storage::dense) return {sequence.index, key};
  if (problem.keys.storage == Storage::packed) return {0, sequence.first_key_row + key};
  return find_page(problem.pages, sequence.index, static_cast<uint32_t>(key));
}

// The element offset of a key's row in k or v.
RAPT_SHARED int64_t key_offset(const View& view, KeyPlace place, int32_t kv_head) {
  return view.offset(place.outer, kv_head, place.token);
}

}  // namespace rapt::core
