// One sequence of a problem: where its tokens are, and which keys each query sees.
// Whatever the length tensors and the page table hold, everything here stays inside the buffers.
#pragma once

#include "core/problem.hpp"

namespace rapt::core {

// The lengths of all earlier sequences added up, which place a sequence that has no prefix sums.
struct TokensBefore {
  int64_t queries = 0;
  int64_t keys = 0;

  RAPT_SHARED TokensBefore operator+(const TokensBefore& other) const {
    return {queries + other.queries, keys + other.keys};
  }
};

// What sequence `index` adds to TokensBefore.
RAPT_SHARED TokensBefore tokens_of(const Problem& problem, int32_t index) {
  TokensBefore tokens;
  if (problem.queries.back_to_back())
    tokens.queries = clamp<int64_t>(problem.queries.lens[index], 0, kMaxTokens);
  if (problem.keys.back_to_back())
    tokens.keys = clamp<int64_t>(problem.keys.lens[index], 0, kMaxTokens);
  return tokens;
}

struct Extent {
  int64_t first_row = 0;  // in a packed tensor; otherwise 0
  int32_t length = 0;
};

RAPT_SHARED Extent find_extent(const Tokens& tokens, int32_t index, int64_t before) {
  int64_t first = 0;
  int64_t end = tokens.capacity;
  if (tokens.storage == Storage::packed) {
    first = clamp<int64_t>(tokens.offsets ? tokens.offsets[index] : before, 0, end);
    if (!tokens.lens) end = clamp(tokens.offsets[index + 1], first, end);
  }
  const int64_t room = lesser<int64_t>(end - first, kMaxTokens);
  const int64_t length = tokens.lens ? clamp<int64_t>(tokens.lens[index], 0, room) : room;
  return {first, static_cast<int32_t>(length)};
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
  const Extent queries = find_extent(problem.queries, index, before.queries);
  const Extent keys = find_extent(problem.keys, index, before.keys);
  const int64_t start = problem.kv_starts ? problem.kv_starts[index] : 0;
  int64_t offset = problem.q_offsets ? problem.q_offsets[index] : problem.q_offset;
  if (problem.bottom_right) offset = keys.length - queries.length;

  Sequence sequence;
  sequence.first_query_row = queries.first_row;
  sequence.first_key_row = keys.first_row;
  sequence.q_offset = offset = clamp(offset, -kOpenWindow / 2, kOpenWindow / 2);
  sequence.index = index;
  sequence.rows = problem.queries.storage == Storage::dense
                      ? static_cast<int32_t>(problem.queries.capacity)
                      : queries.length;
  sequence.queries = lesser(queries.length, problem.mask.queries);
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
  const Integers flat{pages.entries.data, 1, pages.entries.wide};
  return flat[sequence * pages.sequence_stride + page * pages.entries.stride];
}

// A key's place along the outer and token axes of k and v.
struct KeyPlace {
  int32_t outer = 0;
  int64_t token = 0;
};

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
