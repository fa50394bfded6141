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

struct Append {
  int32_t batch = 0;
  int32_t heads = 0;
  CacheTransfer k, v;
  Tokens fresh;  // dense, or packed with prefix sums
  Tokens held;   // what the cache has already: dense or paged
  PageTable pages;

  RAPT_SHARED int64_t rows() const {
    return fresh.storage == Storage::packed ? fresh.capacity : fresh.capacity * batch;
  }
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

// Where new row number `row` goes: nowhere if it is in no sequence, or the cache has no place for
// it. A bad page number drops its tokens, since clamping it would overwrite another sequence's.
RAPT_SHARED Move find_move(const Append& append, int64_t row) {
  const bool packed = append.fresh.storage == Storage::packed;
  const int32_t sequence = packed ? sequence_at(append.fresh.offsets, append.batch, row)
                                  : static_cast<int32_t>(row / append.fresh.capacity);
  const KeyPlace from = packed ? KeyPlace{0, row} : KeyPlace{sequence, row % append.fresh.capacity};
  const Extent fresh = find_extent(append.fresh, sequence, 0);
  const int64_t step = from.token - fresh.first_row;
  const int64_t key = find_extent(append.held, sequence, 0).length + step;
  if (step < 0 || step >= fresh.length || key >= append.held.capacity) return {};
  if (append.held.storage == Storage::dense) return {from, {sequence, key}, true, sequence};

  const PageTable& pages = append.pages;
  const int64_t page = page_entry(pages, sequence, static_cast<int32_t>(key / pages.page_size));
  if (page < 0 || page >= pages.pool_pages) return {};
  return {from, {static_cast<int32_t>(page), key % pages.page_size}, true, sequence};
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
