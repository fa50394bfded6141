// The pack for rows that keep their type, and the unpack. Finding a tile takes more instructions
// than copying it, so one warp does that for a whole CTA, which then copies the tile of several
// heads.
#include "cuda/repack/pieces.cuh"
#include "cuda/repack/tiles.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::repack {
namespace {

constexpr int kThreads = 128;
constexpr int kCtasPerMultiprocessor = 8;

// How a CTA walks its rows: by token, then head, then piece.
struct Walk {
  int32_t width = 0;     // bytes of an access to the caller's tensor
  int32_t accesses = 0;  // in a row
  int32_t pieces = 0;    // in a row
  int32_t heads = 0;     // in a group
  uint32_t groups = 0;
  SmallDivisor by_pieces, by_heads;
  bool by_columns = false;  // the tokens come last instead
  // In bytes.
  int64_t step = 0;        // from one access to the next
  int64_t piece_step = 0;  // that, times the pieces
  int64_t own_head = 0;
  int64_t copy_head = 0;
  int32_t copy_token = 0;
};

struct Arguments {
  Copy copy;
  Walk walks[kMostMoves];
};

// What the first warp has found, for a group's first head.
struct Rows {
  char* own[kTileTokens];
  char* copy;
  int32_t tokens;
  int32_t heads;
};

struct Spot {
  char* own_row;
  char* copy_row;
  int piece;
  bool exists;

  RAPT_DEVICE Spot(const Walk& walk, const Rows& rows, int index, bool by_columns) {
    const int rest = by_columns ? index / kTileTokens : index;
    const int row = walk.by_pieces.quotient(rest);
    const int token = by_columns ? index % kTileTokens : walk.by_heads.quotient(row);
    const int head = by_columns ? row : row - token * walk.heads;
    piece = rest - row * walk.pieces;
    exists = (token < rows.tokens) & (head < rows.heads);
    own_row = rows.own[token % static_cast<uint32_t>(kTileTokens)] + head * walk.own_head;
    copy_row = rows.copy + head * walk.copy_head + token * walk.copy_token;
  }
};

// A narrow access has a register to itself, so that no load waits for another.
template <int Width>
using Loaded = std::conditional_t<(Width < 4), uint32_t, Access<Width>>;

template <int Width>
RAPT_DEVICE Piece<kPieceBytes> joined(const Loaded<Width> (&loaded)[kPieceBytes / Width]) {
  Piece<kPieceBytes> piece{};
  if constexpr (Width < 4) {
#pragma unroll
    for (int i = 0; i < kPieceBytes / Width; ++i)
      piece.words[i * Width / 4] += loaded[i] << i * Width % 4 * 8;
  } else {
    memcpy(&piece, loaded, kPieceBytes);
  }
  return piece;
}

template <int Width>
RAPT_DEVICE void pack(const Walk& walk, const Rows& rows) {
  constexpr int kInFlight = core::lesser(Width, 4);
  constexpr int kAccesses = kPieceBytes / Width;
  const int count = rows.tokens * walk.heads * walk.pieces;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    Loaded<Width> loaded[kInFlight][kAccesses] = {};
    Piece<kPieceBytes>* to[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Spot spot(walk, rows, first + i * kThreads, false);
      const auto* from = as_global<Access<Width>>(spot.own_row) + spot.piece * kAccesses;
      const int inside = spot.exists ? walk.accesses - spot.piece * kAccesses : 0;
#pragma unroll
      for (int access = 0; access < kAccesses; ++access)
        if (access < inside) loaded[i][access] = from[access];
      to[i] = spot.exists ? as_global<Piece<kPieceBytes>>(spot.copy_row) + spot.piece : nullptr;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (to[i] != nullptr) *to[i] = joined<Width>(loaded[i]);
  }
}

// Narrow stores merge only inside one instruction. So a row's pieces are interleaved here, and
// neighbouring lanes take neighbouring accesses.
template <int Width>
RAPT_DEVICE void unpack(const Walk& walk, const Rows& rows) {
  constexpr int kInFlight = Width > 4 ? 4 : 2;
  constexpr int kAccesses = kPieceBytes / Width;
  const int count = (walk.by_columns ? kTileTokens : rows.tokens) * walk.heads * walk.pieces;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    Loaded<Width> loaded[kInFlight][kAccesses] = {};
    char* to[kInFlight];
    int left[kInFlight];  // of the row's accesses, from the lane's first
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Spot spot(walk, rows, first + i * kThreads, walk.by_columns);
      const auto* from = as_global<Access<Width>>(spot.copy_row) + spot.piece;
      left[i] = spot.exists ? walk.accesses - spot.piece : 0;
      to[i] = spot.own_row + spot.piece * walk.step;
#pragma unroll
      for (int access = 0; access < kAccesses; ++access)
        if (access * walk.pieces < left[i]) loaded[i][access] = from[access * walk.pieces];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int access = 0; access < kAccesses; ++access, to[i] += walk.piece_step)
        if (access * walk.pieces < left[i]) *as_global<Access<Width>>(to[i]) = loaded[i][access];
    }
  }
}

// The first warp calls this.
template <bool Packs>
RAPT_DEVICE void find_rows(const Copy& copy, const Move& move, const Walk& walk, uint32_t index,
                           Rows& rows) {
  const auto head = static_cast<int32_t>(index % walk.groups) * walk.heads;
  const Tile tile = find_tile<Packs>(copy, move, index / walk.groups, head);
  const int32_t* in_place = copy.lengths.queries_in_place;
  const bool is_left = !Packs && in_place != nullptr && in_place[tile.sequence] > 0;
  rows.own[lane_id()] = own_row(move, tile);
  if (lane_id() != 0) return;
  rows.copy = tile.copy;
  rows.tokens = is_left ? 0 : tile.rows;
  rows.heads = min(walk.heads, move.heads - head);
}

template <bool Packs>
__global__ __launch_bounds__(kThreads, kCtasPerMultiprocessor) void repack_rows(
    const __grid_constant__ Arguments arguments) {
  __shared__ Rows found[2];  // in turn, so that one barrier is enough
  const Copy& copy = arguments.copy;
  ptx::pdl_trigger_and_wait(arguments);
  uint32_t index = blockIdx.x;
  int turn = 0;
#pragma unroll 1
  for (int m = 0; m < copy.move_count; ++m) {
    const Move& move = copy.moves[m];
    const Walk& walk = arguments.walks[m];
    const uint32_t count = walk.groups * count_tiles(copy, Packs && move.of_keys);
#pragma unroll 1
    for (; index < count; index += gridDim.x, turn ^= 1) {
      if (warp_id() == 0) find_rows<Packs>(copy, move, walk, index, found[turn]);
      __syncthreads();
      with_width<kPieceBytes>(walk.width, [&]<class Width>(Width) {
        if constexpr (Packs)
          pack<Width::value>(walk, found[turn]);
        else if constexpr (Width::value > 1)
          unpack<Width::value>(walk, found[turn]);
      });
    }
    index -= count;
  }
}

Walk walk_of(const Move& move, bool packs) {
  constexpr int32_t kPiecesOfGroup = 16;  // for a token: four to each thread
  const int32_t bytes = core::bytes_of(move.own.element);
  const int32_t pieces = pieces_in_row(move);
  Walk walk;
  walk.width = access_bytes(move);
  walk.accesses = move.dim * bytes / walk.width;
  walk.pieces = packs ? pieces : core::ceil_div(walk.accesses * walk.width, kPieceBytes);
  const int32_t most_heads = core::greater(kPiecesOfGroup / pieces, 1);
  walk.groups = core::ceil_div(move.heads, most_heads);
  walk.heads = core::ceil_div<int32_t>(move.heads, walk.groups);
  walk.by_pieces = SmallDivisor(core::greater(walk.pieces, 1));
  walk.by_heads = SmallDivisor(walk.heads);
  walk.by_columns = has_tokens_innermost(move.own);
  walk.step = move.own.dim_stride == 1 ? walk.width : move.own.dim_stride * bytes;
  walk.piece_step = walk.pieces * walk.step;
  walk.own_head = move.own.head_stride * bytes;
  walk.copy_head = move.copy.head_stride * bytes;
  walk.copy_token = pieces * kPieceBytes;
  return walk;
}

template <bool Packs>
void launch_copy(const Copy& copy, const core::Launch& launch) {
  Arguments arguments{.copy = copy};
  int64_t ctas = 0;
  for (int m = 0; m < copy.move_count; ++m) {
    arguments.walks[m] = walk_of(copy.moves[m], Packs);
    ctas += arguments.walks[m].groups * most_tiles(copy, copy.moves[m]);
  }
  ctas = core::lesser<int64_t>(ctas, kCtasPerMultiprocessor * launch.device.multiprocessors);
  launch_kernel<repack_rows<Packs>>({ctas, kThreads}, arguments, launch);
}

}  // namespace

void launch_pack(const Copy& copy, const core::Launch& launch) { launch_copy<true>(copy, launch); }

void launch_unpack(const Copy& copy, const core::Launch& launch) {
  launch_copy<false>(copy, launch);
}

}  // namespace rapt::cuda::repack
