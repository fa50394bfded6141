// Writing new tokens into a cache.
#pragma once

#include "core/quantize.hpp"
#include "core/sequence.hpp"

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

  RAPT_SHARED int32_t row_blocks() const { return ceil_div(dim, kScaleBlock); }
};

RAPT_SHARED int64_t rows_of(const Tokens& tokens, int32_t batch) {
  return tokens.storage == Storage::packed ? tokens.capacity : tokens.capacity * batch;
}

struct Append {
  int32_t batch = 0;
  int32_t heads = 0;
  CacheTransfer k, v;
  Tokens fresh;  // dense, or packed with prefix sums
  Tokens held;   // what the cache has already: dense or paged
  PageTable pages;

  RAPT_SHARED int64_t rows() const { return rows_of(fresh, batch); }
};

struct Move {
  KeyPlace from;
  KeyPlace to;
  bool valid = false;
  int32_t sequence = 0;
};

// The last sequence that starts at or before `row`, or the first. There is at least one.
RAPT_SHARED int32_t sequence_at(const Integers& offsets, int32_t batch, int64_t row) {
  int32_t low = 0;
  for (int32_t high = batch; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    (offsets[middle] <= row ? low : high) = middle;
  }
  return low;
}

// Row number `row` of dense or packed tokens.
struct FreshToken {
  KeyPlace place;
  int32_t sequence = 0;
  int64_t index = 0;  // in its sequence
  bool valid = false;
};

RAPT_SHARED FreshToken find_fresh(const Tokens& tokens, int32_t batch, int64_t row) {
  if (row >= rows_of(tokens, batch)) return {};
  const bool packed = tokens.storage == Storage::packed;
  const int32_t sequence = packed ? sequence_at(tokens.offsets, batch, row)
                                  : static_cast<int32_t>(row / tokens.capacity);
  const KeyPlace place = packed ? KeyPlace{0, row} : KeyPlace{sequence, row % tokens.capacity};
  const Extent extent = find_extent(tokens, sequence, 0);
  const int64_t index = place.token - extent.first_row;
  return {place, sequence, index, index >= 0 && index < extent.length};
}

// Where a new token goes: nowhere if it is in no sequence, or the cache has no place for it. A bad
// page number drops its tokens, since clamping it would overwrite another sequence's.
RAPT_SHARED Move find_move(const Append& append, const FreshToken& token) {
  if (!token.valid) return {};
  const KeyPlace from = token.place;
  const int32_t sequence = token.sequence;
  const int64_t key = find_extent(append.held, sequence, 0).length + token.index;
  if (key >= append.held.capacity) return {};
  if (append.held.storage == Storage::dense) return {from, {sequence, key}, true, sequence};

  const PageTable& pages = append.pages;
  const int64_t page = page_entry(pages, sequence, static_cast<int32_t>(key / pages.page_size));
  if (page < 0 || page >= pages.pool_pages) return {};
  return {from, {static_cast<int32_t>(page), key % pages.page_size}, true, sequence};
}

RAPT_SHARED Move find_move(const Append& append, int64_t row) {
  return find_move(append, find_fresh(append.fresh, append.batch, row));
}

// Quantises one block of one head of a new token. `unit` is below heads * row_blocks().
RAPT_SHARED void append_block(const CacheTransfer& transfer, const Move& move, int64_t unit) {
  const auto head = static_cast<int32_t>(unit / transfer.row_blocks());
  const int64_t begin = unit % transfer.row_blocks() * kScaleBlock;
  const RowBlock block{key_offset(transfer.from, move.from, head),
                       key_offset(transfer.to, move.to, head),
                       scale_offset(transfer.to, move.sequence, move.to.outer, head, move.to.token),
                       begin, lesser<int64_t>(begin + kScaleBlock, transfer.dim)};
  quantize_block(transfer.from, transfer.to, block, Rounding::up);
}

}  // namespace rapt::core
