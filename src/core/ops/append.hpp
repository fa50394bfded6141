// Writing new tokens into a cache.
#pragma once

#include "core/ops/fresh_tokens.hpp"
#include "core/ops/quantize.hpp"

namespace rapt::core {

// New keys and their cache, or new values and theirs. Both have one element type.
struct Transfer {
  View from;
  View to;
  int32_t dim = 0;
};

// The same for a cache that may be quantised, though not in blocks of tokens.
struct CacheTransfer {
  View from;
  Operand to;
  int32_t dim = 0;
  bool must_fit = false;  // a value that its head's scale would clip is stored as NaN

  RAPT_SHARED int32_t row_blocks() const { return ceil_div(dim, block_length(to)); }
};

struct Append {
  int32_t batch = 0;
  int32_t heads = 0;
  CacheTransfer k, v;
  Tokens fresh;  // dense, or packed with prefix sums
  Tokens held;   // what the cache has already: dense or paged
  PageTable pages;
  Integers
      slots;  // optional: each packed token's place in the pool, in a batch of 1 with no `held`

  RAPT_SHARED int64_t rows() const { return rows_of(fresh, batch); }
};

struct Move {
  KeyPlace from;
  KeyPlace to;
  bool valid = false;
  int32_t sequence = 0;
};

// The place in the cache of a sequence's key number `key`, if it has one. A bad page number gives
// none, since clamping it would overwrite another sequence's tokens.
RAPT_SHARED Move move_to_key(const Append& append, KeyPlace from, int32_t sequence, int64_t key) {
  if (key >= append.held.capacity) return {};
  if (append.held.storage == Storage::dense) return {from, {sequence, key}, true, sequence};

  const PageTable& pages = append.pages;
  const int64_t page = page_entry(pages, sequence, static_cast<int32_t>(key / pages.page_size));
  if (!is_in_pool(pages, page)) return {};
  return {from, {static_cast<int32_t>(page), key % pages.page_size}, true, sequence};
}

// Where a new token goes: nowhere if it is in no sequence, or the cache has no place for it.
RAPT_SHARED Move find_move(const Append& append, const FreshToken& token) {
  if (!token.valid) return {};
  const int64_t held = append.held.lens[token.sequence];
  if (held < 0 || held > append.held.capacity) return {};
  return move_to_key(append, token.place, token.sequence, held + token.index);
}

// A slot outside the pool gives no place. No attention can read it, so nothing need mark the loss.
RAPT_SHARED Move move_to_slot(const Append& append, int64_t row) {
  const int64_t slot = append.slots[row];
  const int64_t page = slot / append.pages.page_size;
  if (slot < 0 || !is_in_pool(append.pages, page)) return {};
  return {{0, row}, {static_cast<int32_t>(page), slot % append.pages.page_size}, true};
}

RAPT_SHARED Move find_move(const Append& append, int64_t row, bool sorted = true) {
  if (append.slots) return move_to_slot(append, row);
  return find_move(append, find_fresh(append.fresh, append.batch, row, sorted));
}

// Whether this thread finds a place for each of a sequence's new tokens.
RAPT_SHARED bool has_room(const Append& append, int32_t sequence, bool sorted, ThreadSlice thread) {
  if (!has_sound_rows(append.fresh, sequence, sorted)) return false;
  const int64_t held = append.held.lens[sequence];
  const int64_t count = count_fresh(append.fresh, sequence);
  if (held < 0 || held > append.held.capacity - count) return false;
  if (append.held.storage == Storage::dense) return true;

  const int64_t page_size = append.pages.page_size;
  bool room = true;
  for (int64_t index = thread.index * page_size; index < count; index += thread.count * page_size)
    room &= move_to_key(append, {}, sequence, held + index).valid;
  return room && (count == 0 || move_to_key(append, {}, sequence, held + count - 1).valid);
}

// Tokens that are lost to a negative length or to bad prefix sums may leave the caller with a legal
// length. The first key that is then read in their stead becomes NaN.
RAPT_SHARED void mark_lost_tokens(const Append& append, int32_t sequence, bool sorted) {
  const int64_t held = append.held.lens[sequence];
  if (has_sound_rows(append.fresh, sequence, sorted) &&
      (held >= 0 || held + count_fresh(append.fresh, sequence) <= 0))
    return;
  const Move move = move_to_key(append, {}, sequence, greater<int64_t>(held, 0));
  if (!move.valid || append.k.dim == 0) return;
  const View& keys = append.k.to;
  const int32_t bytes = bytes_of(keys.element);
  for (int32_t head = 0; head < append.heads; ++head) {
    auto* first = static_cast<uint8_t*>(keys.data) + key_offset(keys, move.to, head) * bytes;
    for (int32_t byte = 0; byte < bytes; ++byte) first[byte] = kNanByte;
  }
}

// Quantises one block of one head of a new token. `unit` is below heads * row_blocks().
template <class Lanes = OneLane>
RAPT_SHARED void append_block(const CacheTransfer& transfer, const Move& move, int64_t unit) {
  const auto head = static_cast<int32_t>(unit / transfer.row_blocks());
  const RowBlock row{key_offset(transfer.from, move.from, head),
                     key_offset(transfer.to, move.to, head),
                     scale_offset(transfer.to, move.sequence, move.to.outer, head, move.to.token)};
  quantize_block<Lanes>(transfer.from, transfer.to,
                        row.nth(unit % transfer.row_blocks(), transfer.to, transfer.dim),
                        Rounding::up, transfer.must_fit);
}

}  // namespace rapt::core
