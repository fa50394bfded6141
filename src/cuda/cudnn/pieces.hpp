// How the sequences of a call become the batch that cuDNN is told of. For both devices, so that it
// is tested with no GPU.
#pragma once

#include "core/sequence.hpp"
#include "cuda/cudnn/plan_key.hpp"

namespace rapt::cuda::cudnn {

inline constexpr int32_t kTileQueries = 256;   // what one of cuDNN's CTAs takes on SM100
inline constexpr int32_t kLongSequence = 128;  // so many queries always find slots
inline constexpr int32_t kLeastSplitKeys = 512;
inline constexpr int32_t kMostSplitTiles = 64;

// What the host has settled from the shapes. A slot is a place in cuDNN's batch.
struct Batching {
  Band band;
  // Whether sequences are cut into pieces, which cuDNN finds by offsets. Otherwise slot i holds
  // sequence i, from its first query and key.
  bool cuts = false;
  int32_t slots = 0;
  int32_t piece_queries = 0;  // the most in one
  int32_t least_queries = 1;  // a shorter sequence is left over
  int32_t table_pages = 0;    // for each slot
  // A second plan, with no band, takes splits of the keys that all of a sequence's queries see.
  int32_t split_slots = 0;
  int32_t split_tiles = 0;  // how many tiles of queries it should get, for each head
};

// What one slot holds.
struct Piece {
  core::Range queries;
  core::Range keys;
};

// The keys that cuDNN shows a query, by its documentation.
RAPT_SHARED core::Range seen_in_cudnn(const Band& band, const Piece& piece, int32_t query) {
  const int64_t diagonal = band.diagonal == Diagonal::bottom_right
                               ? int64_t{piece.keys.end} - piece.queries.end + query
                               : int64_t{piece.keys.begin} - piece.queries.begin + query;
  const auto inside = [&](int64_t key) {
    return static_cast<int32_t>(core::clamp<int64_t>(key, piece.keys.begin, piece.keys.end));
  };
  return {band.left == Band::kOpen ? piece.keys.begin : inside(diagonal - band.left),
          band.right == Band::kOpen ? piece.keys.end : inside(diagonal + band.right + 1)};
}

// Beyond so many keys, the sums of cuDNN's prefill miss the type's bound: float16's error is 1.2e-3
// at 2^20.
RAPT_SHARED int32_t most_keys(const core::Problem& problem) {
  return problem.q.element == core::Element::f16 && problem.queries.capacity > 1 ? 750'000
                                                                                 : core::kMaxTokens;
}

// A piece's keys start on a multiple of this.
RAPT_SHARED int32_t key_step(const core::Problem& problem) {
  return problem.keys.storage == core::Storage::paged ? problem.pages.page_size : 1;
}

// Splits hold whole blocks of so many keys.
RAPT_SHARED int32_t split_block(const core::Problem& problem) {
  return core::greater(key_step(problem), 128);
}

// What cuDNN gets of one sequence. One that sees a key and has no pieces is left over, for a kernel
// of our own.
struct Portion {
  core::Sequence sequence;
  int32_t first_query = 0;  // of its first piece; no earlier query sees a key
  int32_t pieces = 0;
  int32_t splits = 0;
  int32_t split_blocks = 0;  // its first keys, which the splits have and the pieces then lack
  int32_t first_slot = 0;
  int32_t first_split_slot = 0;
  int32_t first_partial_row = 0;

  RAPT_SHARED int32_t queries() const { return sequence.queries - first_query; }

  RAPT_SHARED bool is_left_over() const { return pieces == 0 && !sequence.keys.empty(); }

  RAPT_SHARED core::Range queries_of(const Batching& batching, int32_t piece) const {
    const int32_t begin = first_query + piece * batching.piece_queries;
    return {begin, core::lesser(begin + batching.piece_queries, sequence.queries)};
  }

  RAPT_SHARED Piece piece(const core::Problem& problem, const Batching& batching,
                          int32_t index) const {
    const core::Range own = queries_of(batching, index);
    core::Range keys = sequence.seen_by_any(own);
    keys.begin = batching.cuts ? keys.begin - keys.begin % key_step(problem) : 0;
    keys.begin += split_blocks * split_block(problem);
    return {own, keys};
  }

  RAPT_SHARED core::Range keys_of_split(const core::Problem& problem, int32_t split) const {
    const auto edge = [&](int64_t index) {
      return sequence.keys.begin +
             static_cast<int32_t>(index * split_blocks / splits) * split_block(problem);
    };
    return {edge(split), edge(split + 1)};
  }

  // The splits of one piece lie together, both in slots and in the rows of their partials.
  RAPT_SHARED int32_t split_slot(int32_t piece, int32_t split) const {
    return first_split_slot + piece * splits + split;
  }

  RAPT_SHARED int32_t partial_row(const Batching& batching, int32_t piece, int32_t split) const {
    return first_partial_row + piece * batching.piece_queries * splits +
           split * queries_of(batching, piece).size();
  }
};

// Whether cuDNN's band shows each of a piece's queries just its own keys. Each edge bends only
// once, so the first and the last query tell. cuDNN leaves a row with no key undefined.
RAPT_SHARED bool fits_band(const Band& band, const core::Sequence& sequence, const Piece& piece) {
  const auto agrees = [&](int32_t query) {
    const core::Range ours = sequence.seen_by(query);
    const core::Range theirs = seen_in_cudnn(band, piece, query);
    return !ours.empty() && ours.begin == theirs.begin && ours.end == theirs.end;
  };
  return agrees(piece.queries.begin) && agrees(piece.queries.end - 1) &&
         (band.diagonal != Diagonal::bottom_right || piece.keys.size() >= piece.queries.size());
}

// With no splits, and no slots yet.
RAPT_SHARED Portion portion_of(const core::Problem& problem, const Batching& batching,
                               const core::Sequence& sequence) {
  Portion portion{sequence};
  if (sequence.keys.empty() || sequence.keys.size() > most_keys(problem)) return portion;
  if (batching.cuts)
    portion.first_query = static_cast<int32_t>(
        core::greater<int64_t>(int64_t{sequence.keys.begin} + 1 - sequence.band_end, 0));
  if (portion.queries() < batching.least_queries) return portion;
  const int32_t pieces = core::ceil_div(portion.queries(), batching.piece_queries);
  RAPT_NO_UNROLL
  for (int32_t index = 0; index < pieces; ++index) {
    if (!fits_band(batching.band, sequence, portion.piece(problem, batching, index)))
      return portion;
  }
  portion.pieces = pieces;
  return portion;
}

// Where a batch has more pieces than there are slots, its short sequences give way.
RAPT_SHARED void make_room(Portion& portion) {
  if (portion.queries() < kLongSequence) portion.pieces = 0;
}

// The whole blocks that all its queries see, and that leave each query a key for its piece.
RAPT_SHARED int32_t common_blocks(const core::Problem& problem, const Portion& portion) {
  if (portion.pieces == 0) return 0;
  return (portion.sequence.seen_by(portion.first_query).size() - 1) / split_block(problem);
}

// The work that could be split, in tiles of queries times blocks of keys.
RAPT_SHARED int64_t splittable_work(const core::Problem& problem, const Batching& batching,
                                    const Portion& portion) {
  const int32_t tiles =
      core::greater(core::ceil_div(portion.queries(), kTileQueries), portion.pieces);
  return batching.split_slots > 0 ? int64_t{tiles} * common_blocks(problem, portion) : 0;
}

// Each sequence gets a part of `split_tiles` in proportion to its work, so all fit the slots.
RAPT_SHARED void choose_splits(const core::Problem& problem, const Batching& batching,
                               int64_t all_work, Portion& portion) {
  if (all_work == 0) return;
  const int64_t blocks = common_blocks(problem, portion);
  const int64_t splits =
      core::lesser(batching.split_tiles * blocks / all_work,
                   core::lesser(blocks, blocks * split_block(problem) / kLeastSplitKeys));
  if (splits < 2) return;
  portion.splits = static_cast<int32_t>(splits);
  portion.split_blocks = static_cast<int32_t>(blocks);
}

}  // namespace rapt::cuda::cudnn
