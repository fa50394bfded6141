// Key ranges and key lists. Whatever their tensors hold, they give only keys that the caller of
// these functions allows.
#pragma once

#include "core/sequence.hpp"

namespace rapt::core {

// The key range of one of the sequence's `queries`, in a problem that has ranges.
RAPT_SHARED Range key_range_of(const KeyRanges& ranges, const Sequence& sequence, int32_t query) {
  const int64_t at = sequence.index * ranges.sequence_stride +
                     (sequence.first_query_row + query) * ranges.query_stride;
  const auto bound = [&](int64_t offset) RAPT_INLINED {
    return static_cast<int32_t>(clamp<int64_t>(ranges.bounds.at_offset(offset), 0, kMaxTokens));
  };
  return {bound(at), bound(at + ranges.bounds.stride)};
}

// The keys that a query sees, its mask and its list aside.
RAPT_SHARED Range seen_by(const Problem& problem, const Sequence& sequence, int32_t query) {
  const Range seen = sequence.seen_by(query);
  if (!problem.ranges || seen.empty()) return seen;
  return intersect(seen, key_range_of(problem.ranges, sequence, query));
}

// Where the list of one of the sequence's `queries` starts.
RAPT_SHARED int64_t list_offset(const KeyLists& lists, const Sequence& sequence, int32_t kv_head,
                                int32_t query) {
  const uint32_t list = static_cast<uint32_t>(query) / static_cast<uint32_t>(lists.rows);
  return sequence.index * lists.sequence_stride + kv_head * lists.head_stride +
         (sequence.first_query_row + list) * lists.list_stride;
}

// Whether a sequence's queries all have the same list. Under batch_invariant nothing may follow
// from that, since a single query always has.
RAPT_SHARED bool has_one_list_for_all(const Problem& problem) {
  return problem.lists.list_stride == 0 && !problem.batch_invariant;
}

inline constexpr int32_t kNoKey = -1;

// A list is walked as a sequence of its own: its entries' keys, back to back. This is how many
// those are.
RAPT_SHARED int32_t listed_keys(const KeyLists& lists) { return lists.length * lists.keys; }

// The key at `position` of that sequence. It is kNoKey past the end, and where the entry names no
// key in `allowed`, which begins at 0 or later.
RAPT_SHARED int32_t listed_key(const KeyLists& lists, int64_t list, uint32_t position,
                               Range allowed) {
  if (position >= static_cast<uint32_t>(listed_keys(lists))) return kNoKey;
  const auto keys = static_cast<uint32_t>(lists.keys);
  const uint32_t index = keys == 1 ? position : position / keys;
  const int64_t entry = lists.entries.at_offset(list + index * lists.entries.stride);
  if (!lies_in(entry, 0, kMaxTokens)) return kNoKey;
  const int64_t key = int64_t{static_cast<uint32_t>(entry)} * keys + (position - index * keys);
  return allowed.contains(key) ? static_cast<int32_t>(key) : kNoKey;
}

}  // namespace rapt::core
