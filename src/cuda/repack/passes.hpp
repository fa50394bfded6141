// The arguments of repacking's small kernels: the selection, and the copies.
#pragma once

#include "core/kernel.hpp"
#include "cuda/repack/threshold.hpp"

namespace rapt::cuda::repack {

// A tile has so many tokens of one head. They are copied in pieces of 16 bytes of the copy.
inline constexpr int32_t kTileTokens = 32;
inline constexpr int32_t kPieceBytes = 16;

struct Tiles {
  int64_t queries = 0;
  int64_t keys = 0;

  RAPT_SHARED Tiles operator+(const Tiles& other) const {
    return {queries + other.queries, keys + other.keys};
  }
  RAPT_SHARED int64_t of(bool of_keys) const { return of_keys ? keys : queries; }
};

// What is copied of one sequence. One that is left out has neither rows nor keys.
struct Entry {
  core::Sequence sequence;
  int64_t first_copied_key = 0;  // the row of key 0 in the copies of k and v
  Tiles before;

  RAPT_SHARED Tiles tiles() const {
    return {core::ceil_div(sequence.rows, kTileTokens),
            core::ceil_div(sequence.keys.size(), kTileTokens)};
  }
};

// The length tensors of the derived problems. Those that a call does without are null.
struct DerivedLengths {
  int32_t* keys = nullptr;  // of the copy; -1 poisons the sequence
  int64_t* key_offsets = nullptr;
  // Where launches share the batch, each gives the others' sequences no queries.
  int32_t* copied_queries = nullptr;
  int32_t* queries_in_place = nullptr;
  int64_t* query_offsets = nullptr;
};

struct Selection {
  core::Problem problem;
  Entry* entries = nullptr;  // one for each sequence, and one whose `before` holds the totals
  DerivedLengths lengths;
  core::Range round;  // the sequences whose turn it is
  int64_t room = 0;   // the tokens that the copies of k and v hold
  Threshold threshold;
  bool any_gains = false;  // the threshold then only says who comes first where room is short
};

// Also fills the packed rows of no sequence, if the problem asks for that.
void launch_selection(const Selection& selection, const core::Launch& launch);

// One of the caller's tensors, and its copy. Rows of the copy are whole pieces, back to back.
struct Move {
  core::Operand own;  // with scales only if they are to be multiplied in
  core::View copy;
  int32_t heads = 0;
  int32_t dim = 0;  // of `own`. The copy has zeros after it.
  bool of_keys = false;
  bool must_be_exact = false;  // a sequence whose values the copy cannot hold is left in place
};

inline constexpr int kMostMoves = 4;

struct Copy {
  core::Problem problem;
  const Entry* entries = nullptr;  // null if the lengths are equal
  Entry common;                    // which then stands for each
  int64_t most_keys = 0;           // of the whole batch
  DerivedLengths lengths;
  Move moves[kMostMoves];  // NOLINT(modernize-avoid-c-arrays): std::array is host-only
  int32_t move_count = 0;
};

// The scales of a requantised k and v, and the survey's room.
struct HeadScales {
  float* values = nullptr;    // (k or v, sequence, KV head). An infinite one of k marks its head.
  uint8_t* maxima = nullptr;  // (k or v, KV head, sequence + run)
  uint32_t runs = 0;          // into which the survey cuts each head's tiles

  RAPT_SHARED float* of(const core::Problem& problem, int move) const {
    return values + int64_t{move} * problem.batch * problem.kv_heads;
  }
};

// These need a move. The first takes only contiguous rows that keep their type.
void launch_pack(const Copy& copy, const core::Launch& launch);
void launch_conversion(const Copy& copy, const core::Launch& launch);
// The moves are k's and v's.
void launch_requantization(const Copy& copy, const HeadScales& scales, const core::Launch& launch);
void launch_unpack(const Copy& copy, const core::Launch& launch);

}  // namespace rapt::cuda::repack
