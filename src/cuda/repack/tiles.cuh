// How a warp of either copy kernel finds a tile.
#pragma once

#include <bit>

#include "cuda/ptx/grid.cuh"
#include "cuda/repack/passes.hpp"
#include "cuda/scheduler/small_divisor.hpp"

namespace rapt::cuda::repack {

// The bytes of the widest access that suits each piece of the caller's rows.
inline int32_t access_bytes(const Move& move) {
  const core::Operand& own = move.own;
  const int32_t bytes = core::bytes_of(own.element);
  if (own.dim_stride != 1) return bytes;
  const int32_t columns = kPieceBytes / core::bytes_of(move.copy.element);
  const auto offsets = static_cast<uint64_t>(own.outer_stride | own.head_stride | own.token_stride |
                                             move.dim | columns);
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(own.data) | offsets * bytes);
}

inline int32_t pieces_in_row(const Move& move) {
  return static_cast<int32_t>(move.copy.token_stride * core::bytes_of(move.copy.element) /
                              kPieceBytes);
}

inline bool has_tokens_innermost(const core::View& view) {
  return view.dim_stride != 1 && std::abs(view.token_stride) < std::abs(view.dim_stride);
}

// An upper bound on count_tiles.
inline int64_t most_tiles(const Copy& copy, const Move& move) {
  const core::Problem& problem = copy.problem;
  return (move.of_keys ? copy.most_keys : problem.query_capacity()) / kTileTokens + problem.batch;
}

// Some tokens of one head. Lane i has the element offsets of row i.
struct Tile {
  int32_t sequence = 0;
  int32_t rows = 0;
  char* copy = nullptr;
  int64_t row = 0;
  int64_t scale_row = 0;
};

// Of one head, in the whole batch.
RAPT_DEVICE uint32_t count_tiles(const Copy& copy, bool of_keys) {
  const int32_t batch = copy.problem.batch;
  return copy.entries != nullptr ? copy.entries[batch].before.of(of_keys)
                                 : batch * copy.common.tiles().of(of_keys);
}

// Makes `tile` count from the entry's first.
RAPT_DEVICE Entry find_entry(const Copy& copy, bool of_keys, uint32_t& tile) {
  const Entry* entries = copy.entries;
  if (entries == nullptr) {
    Entry entry = copy.common;
    const auto each = static_cast<uint32_t>(entry.tiles().of(of_keys));
    entry.sequence.index = static_cast<int32_t>(tile / each);
    tile -= entry.sequence.index * each;
    return entry;
  }
  // A search in which each lane tries one place.
  int32_t low = 0;
  for (int32_t count = copy.problem.batch; count > 1;) {
    const int32_t stride = core::ceil_div(count, 32);
    const int64_t ahead = int64_t{lane_id()} * stride;
    const bool reached = ahead < count && entries[low + ahead].before.of(of_keys) <= tile;
    const int32_t skipped = (__popc(__ballot_sync(kWholeWarp, reached)) - 1) * stride;
    low += skipped;
    count = core::lesser(stride, count - skipped);
  }
  tile -= entries[low].before.of(of_keys);
  return entries[low];
}

RAPT_DEVICE Tile find_keys(const Copy& copy, const Move& move, const Entry& entry, int32_t head,
                           int32_t first) {
  const core::Problem& problem = copy.problem;
  const core::Sequence& sequence = entry.sequence;
  first += sequence.keys.begin;
  const int32_t rows = core::lesser(sequence.keys.end - first, kTileTokens);
  const int32_t key = first + core::lesser(lane_id(), rows - 1);
  const core::KeyPlace place = core::find_key(problem, sequence, key);
  if (problem.keys.storage == core::Storage::paged) {
    const int32_t page = core::pages_holding(problem.pages, {key, key + 1}).begin;
    if (!core::is_in_pool(problem.pages, core::page_entry(problem.pages, sequence.index, page)))
      copy.lengths.keys[sequence.index] = -1;
  }
  return {sequence.index, rows,
          static_cast<char*>(move.copy.data) +
              move.copy.offset(sequence.index, head, entry.first_copied_key + first) *
                  core::bytes_of(move.copy.element),
          core::key_offset(move.own, place, head),
          core::scale_offset(move.own, sequence.index, place.outer, head, place.token)};
}

// Of the sequence's first `count` queries. A tile past those has no rows.
RAPT_DEVICE Tile find_queries(const Move& move, const core::Sequence& sequence, int32_t head,
                              int32_t first, int32_t count) {
  const int32_t rows = core::clamp(count - first, 0, kTileTokens);
  const int32_t query = first + core::lesser(lane_id(), rows - 1);
  return {
      sequence.index, rows,
      static_cast<char*>(move.copy.data) +
          core::query_offset(move.copy, sequence, head, first) * core::bytes_of(move.copy.element),
      core::query_offset(move.own, sequence, head, query),
      core::query_scale_offset(move.own, sequence, head, query)};
}

// The whole warp calls this. Unpacking also takes a dense tensor's padding.
template <bool Packs>
RAPT_DEVICE Tile find_tile(const Copy& copy, const Move& move, uint32_t number, int32_t head) {
  const bool of_keys = Packs && move.of_keys;
  const Entry entry = find_entry(copy, of_keys, number);
  const auto first = static_cast<int32_t>(number) * kTileTokens;
  const core::Sequence& sequence = entry.sequence;
  return of_keys
             ? find_keys(copy, move, entry, head, first)
             : find_queries(move, sequence, head, first, Packs ? sequence.queries : sequence.rows);
}

RAPT_DEVICE char* own_row(const Move& move, const Tile& tile) {
  return static_cast<char*>(move.own.data) + tile.row * core::bytes_of(move.own.element);
}

}  // namespace rapt::cuda::repack
