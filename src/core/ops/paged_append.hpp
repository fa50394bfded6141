// All that PagedAttention does before it attends, in one pass: it rotates the new queries and keys,
// writes keys and values to their pages, and states the key lengths. A sequence with a bad value
// gets a bad length.
#pragma once

#include "core/ops/rotary.hpp"

namespace rapt::core {

struct PagedAppend : MovedHeads {
  Append places;        // says where the tokens are and go; its transfers do not count
  Integers slots;       // optional: each token's row of the pool, or below 0 for none
  bool staged = false;  // keys and values stay in their places, to be quantised from there
  int32_t* kv_lens = nullptr;

  RAPT_SHARED int64_t rows() const { return places.rows(); }
  RAPT_SHARED int32_t batch_of_sums() const { return places.batch; }
  RAPT_SHARED int32_t stated() const { return places.batch; }
  RAPT_SHARED int64_t pool_rows() const {
    return int64_t{places.pages.pool_pages} * places.pages.page_size;
  }
};

RAPT_SHARED bool sums_are_sound(const PagedAppend& step, ThreadSlice thread) {
  return sums_are_sound(step.places.fresh, step.places.batch, thread);
}

RAPT_SHARED Move find_move(const PagedAppend& step, const FreshToken& token) {
  if (!step.slots) return find_move(step.places, token);
  const int64_t slot = token.valid ? step.slots[token.place.token] : -1;
  if (slot < 0 || slot >= step.pool_rows()) return {};
  const int32_t page_size = step.places.pages.page_size;
  return {token.place, {static_cast<int32_t>(slot / page_size), slot % page_size}, true};
}

RAPT_SHARED Move find_move(const PagedAppend& step, int64_t row, bool sorted) {
  return find_move(step, find_fresh(step.places.fresh, step.places.batch, row, sorted));
}

// Whether this thread finds nothing in a sequence that the host would refuse.
RAPT_SHARED bool is_legal(const PagedAppend& step, int32_t sequence, bool sorted,
                          ThreadSlice thread) {
  const Append& places = step.places;
  if (!has_sound_rows(places.fresh, sequence, sorted)) return false;
  const int64_t held = places.held.lens[sequence];
  const int64_t count = count_fresh(places.fresh, sequence);
  if (held < 0 || held > places.held.capacity - count || !step.rotary.covers(held, count))
    return false;
  if (!step.slots) return has_room(places, sequence, sorted, thread);
  bool in_pool = true;
  for (int64_t index = thread.index; index < count; index += thread.count)
    in_pool &= step.slots[places.fresh.offsets[sequence] + index] < step.pool_rows();
  return in_pool;
}

RAPT_SHARED void state(const PagedAppend& step, int32_t sequence, bool /*sorted*/, bool legal) {
  const Append& places = step.places;
  step.kv_lens[sequence] =
      legal ? static_cast<int32_t>(places.held.lens[sequence] + count_fresh(places.fresh, sequence))
            : kBadLength;
}

RAPT_SHARED HeadMove find_head(const PagedAppend& step, int64_t row, int64_t head, bool sorted) {
  const FreshToken token = find_fresh(step.places.fresh, step.places.batch, row, sorted);
  const bool stays = head < step.q_heads || step.staged;
  const Move move = stays ? Move{token.place, token.place, token.valid} : find_move(step, token);
  if (!move.valid) return {};
  const int64_t first = lesser(step.places.held.lens[token.sequence], kOpenWindow);
  return move_head(step, head, move.from, move.to, first + token.index);
}

}  // namespace rapt::core
