// How a problem is divided into tiles of query rows and keys.
#pragma once

#include "core/features.hpp"
#include "core/sparse.hpp"

namespace rapt::core {

// A tile's rows hold a head group of `heads` query heads for each of `tokens` queries, head
// fastest, so that K and V are read once for all of them (GQA packing). The heads share one KV
// head, except in the CPU's decode, whose tile may span several. Key tiles start at multiples of
// `keys`.
struct Tiling {
  int32_t heads = 1;
  int32_t tokens = 1;
  int32_t keys = 1;
  int32_t head_groups = 0;  // q_heads / heads
  // With key lists, all of a tile's rows have one list, and key tiles count along it: see
  // `listed_key`. This is then its number of keys.
  int32_t listed_keys = kNoKey;

  RAPT_SHARED int32_t rows() const { return heads * tokens; }
  RAPT_SHARED int32_t query_tiles(const Sequence& sequence) const {
    return ceil_div(sequence.rows, tokens);
  }
  RAPT_SHARED Range queries_of(const Sequence& sequence, int32_t query_tile) const {
    const int32_t first = query_tile * tokens;
    return {first, first + lesser(tokens, sequence.rows - first)};
  }
  RAPT_SHARED int32_t tile_of(int32_t key) const {
    return static_cast<int32_t>(static_cast<uint32_t>(key) / static_cast<uint32_t>(keys));
  }
  // The key tiles that hold some of `some`, and those that hold nothing else.
  RAPT_SHARED Range tiles_touching(Range some) const {
    return some.empty() ? Range{} : Range{tile_of(some.begin), tile_of(some.end - 1) + 1};
  }
  RAPT_SHARED Range tiles_within(Range some) const {
    return {ceil_div(some.begin, keys), some.end / keys};
  }
  // What a kernel walks for queries that may see the keys `seen`, and the tiles of that.
  RAPT_SHARED Range walked(Range seen) const {
    return listed_keys == kNoKey || seen.empty() ? seen : Range{0, listed_keys};
  }
  RAPT_SHARED Range tiles_walked(Range seen) const { return tiles_touching(walked(seen)); }
};

// A tiling with at most `tokens` queries in a tile, and fewer if that many would not share a list.
RAPT_SHARED Tiling tiling_of(const Problem& problem, int32_t heads, int32_t tokens, int32_t keys) {
  const KeyLists& lists = problem.lists;
  while (lists && !has_one_list_for_all(problem) && lists.rows % tokens != 0) --tokens;
  return {heads, tokens, keys, problem.q_heads / heads, lists ? listed_keys(lists) : kNoKey};
}

// The most query heads of one KV head that fit in `rows`, as a divisor of them all.
RAPT_SHARED int32_t most_heads_in(const Problem& problem, int32_t rows) {
  int32_t heads = lesser(problem.group(), rows);
  while (problem.group() % heads != 0) --heads;
  return heads;
}

// Packs as many heads as leaves under a tenth of the rows unused. It looks at no length, so that a
// sequence is tiled alike in every batch.
RAPT_SHARED Tiling make_tiling(const Problem& problem, int32_t rows, int32_t keys) {
  int32_t heads = lesser(problem.group(), rows);
  while (problem.group() % heads != 0 || rows % heads * 10 >= rows) --heads;
  const Tiling tiling = tiling_of(problem, heads, rows / heads, keys);
  if (tiling.tokens == rows / heads) return tiling;
  heads = most_heads_in(problem, rows);
  const Tiling by_heads = tiling_of(problem, heads, rows / heads, keys);
  return by_heads.rows() > tiling.rows() ? by_heads : tiling;
}

// Part `part` of `parts` nearly equal ranges. The later ones are the longer.
RAPT_SHARED Range part_of(Range whole, int32_t part, int32_t parts) {
  const int32_t size = whole.size() / parts;
  const int32_t shorter = parts - whole.size() % parts;
  const int32_t begin = whole.begin + part * size + greater(part - shorter, 0);
  return {begin, begin + size + (part >= shorter ? 1 : 0)};
}

// One tile of query rows over a range of key tiles: what a CTA or a CPU thread does at a time.
struct WorkTile {
  Sequence sequence;
  Range queries;
  Range key_tiles;
  int32_t first_head = 0;
  int32_t kv_head = 0;
  int32_t splits = 1;         // above 1, the rows' results are partial
  int64_t first_partial = 0;  // the slot of row 0's partial result; row r's is r slots on
};

// Makes `work` one whole tile of the sequence that it holds.
RAPT_SHARED void set_tile(const Problem& problem, const Tiling& tiling, int32_t query_tile,
                          int32_t head_group, WorkTile& work) {
  work.queries = tiling.queries_of(work.sequence, query_tile);
  work.key_tiles = tiling.tiles_walked(work.sequence.seen_by_any(work.queries));
  work.first_head = head_group * tiling.heads;
  work.kv_head =
      tiling.head_groups == problem.kv_heads ? head_group : work.first_head / problem.group();
  work.splits = 1;
  work.first_partial = 0;
}

RAPT_SHARED WorkTile make_work(const Problem& problem, const Tiling& tiling,
                               const Sequence& sequence, int32_t query_tile, int32_t head_group) {
  WorkTile work;
  work.sequence = sequence;
  set_tile(problem, tiling, query_tile, head_group, work);
  return work;
}

}  // namespace rapt::core
