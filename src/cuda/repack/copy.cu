// The copy kernel. A warp takes a tile of one head's tokens at a time. Each lane finds one of the
// rows, and then all lanes walk the tile's pieces.
#include <bit>

#include "cuda/ptx/grid.cuh"
#include "cuda/repack/passes.hpp"
#include "cuda/repack/pieces.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::repack {
namespace {

constexpr int kWarps = 8;
constexpr int kCtasPerMultiprocessor = 4;
constexpr int kInFlight = 4;  // pieces, in each lane

// Exact for numerators whose product with the divisor is below 2^22.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int32_t by) : reciprocal_(core::ceil_div(1 << kBits, by)) {}
  RAPT_DEVICE int divide(uint32_t value) const { return value * reciprocal_ >> kBits; }

 private:
  static constexpr int kBits = 22;
  uint32_t reciprocal_ = 0;
};

// How a move walks the rows of the caller's tensor.
struct Walk {
  int64_t step = 0;      // bytes from one access to the next
  int32_t width = 0;     // bytes of an access
  int32_t accesses = 0;  // in a row
  int32_t pieces = 0;    // in a row of the copy
  Divisor by_pieces;
  Divisor by_block;              // from a column to its scale
  bool scales_differ = false;    // inside a piece
  bool has_scale_bytes = false;  // each piece has one, in E8M0
  bool by_columns = false;  // tokens are innermost, so neighbouring lanes take neighbouring rows
};

struct Arguments {
  Copy copy;
  Walk walks[kMostMoves];
  Entry common;  // where the lengths are equal
};

// A warp's tile. Lane i has the element offsets of row i.
struct Tile {
  int32_t sequence = 0;
  int32_t rows = 0;
  char* copy = nullptr;
  int64_t row = 0;
  int64_t scale_row = 0;
};

// Makes `tile` count from the entry's first.
RAPT_DEVICE Entry find_entry(const Arguments& arguments, int64_t Tiles::*side, int64_t& tile) {
  const Entry* entries = arguments.copy.entries;
  if (entries == nullptr) {
    Entry entry = arguments.common;
    const int64_t each = entry.tiles().*side;
    entry.sequence.index = static_cast<int32_t>(tile / each);
    tile -= entry.sequence.index * each;
    return entry;
  }
  // A search in which each lane tries one place.
  int32_t low = 0;
  for (int32_t count = arguments.copy.problem.batch; count > 1;) {
    const int32_t stride = core::ceil_div(count, 32);
    const int64_t ahead = int64_t{lane_id()} * stride;
    const bool reached = ahead < count && entries[low + ahead].before.*side <= tile;
    const int32_t skipped = (__popc(__ballot_sync(kWholeWarp, reached)) - 1) * stride;
    low += skipped;
    count = core::lesser(stride, count - skipped);
  }
  tile -= entries[low].before.*side;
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

// A lane's piece in one step of the walk.
struct Spot {
  int row;
  int piece;

  RAPT_DEVICE Spot(const Walk& walk, int step) {
    const int index = 32 * step + lane_id();
    row = walk.by_pieces.divide(index);
    piece = index - row * walk.pieces;
    if (!walk.by_columns) return;
    // Two pieces of 16 rows, which are whole sectors of both tensors.
    row = step < walk.pieces ? step % 2 * 16 + lane_id() % 16 : kTileTokens;
    piece = step / 2 * 2 + lane_id() / 16;
  }

  RAPT_DEVICE Piece<kPieceBytes>& in_copy(const Walk& walk, const Tile& tile) const {
    return reinterpret_cast<Piece<kPieceBytes>*>(tile.copy)[row * walk.pieces + piece];
  }

  // Calls access(address, step, count) for the piece in the caller's tensor, which has Accesses.
  template <int Accesses, class Visit>
  RAPT_DEVICE auto in_own(const Walk& walk, const Tile& tile, char* own_row, Visit access) const {
    auto* first =
        reinterpret_cast<char*>(__shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_row), row));
    return access(first + piece * Accesses * walk.step, walk.step,
                  row < tile.rows ? walk.accesses - piece * Accesses : 0);
  }
};

RAPT_DEVICE int steps_of(const Walk& walk, const Tile& tile) {
  return walk.by_columns ? walk.pieces : (tile.rows * walk.pieces + 31) / 32;
}

RAPT_DEVICE char* own_row(const Move& move, const Tile& tile) {
  return static_cast<char*>(move.own.data) + tile.row * core::bytes_of(move.own.element);
}

// The scales of a piece's first `columns` elements.
struct PieceScales {
  int64_t row;
  int first;
  int columns;

  RAPT_DEVICE PieceScales(const Move& move, const Tile& tile, Spot spot, int elements)
      : row(__shfl_sync(kWholeWarp, tile.scale_row, spot.row)),
        first(spot.piece * elements),
        columns(spot.row < tile.rows ? move.dim - first : 0) {}

  RAPT_DEVICE int64_t offset(const Move& move, const Walk& walk, int element) const {
    return row + walk.by_block.divide(first + element) * move.own.scales.dim_stride;
  }
};

template <int N>
RAPT_DEVICE void apply_scales(float (&values)[N], const Move& move, const Walk& walk,
                              const PieceScales& scales) {
  float scale = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if ((i == 0 || walk.scales_differ) && i < scales.columns)
      scale = core::scale_at(move.own.scales, scales.offset(move, walk, i));
    if (i < scales.columns) values[i] *= scale;
  }
}

// The usual case, in which the scale can be on its way together with the piece.
RAPT_DEVICE uint8_t load_scale_byte(const Move& move, const Walk& walk, const PieceScales& scales) {
  const auto* bytes = static_cast<const uint8_t*>(move.own.scales.data);
  return scales.columns > 0 ? bytes[scales.offset(move, walk, 0)] : ptx::kUnitScale;
}

// A piece of the copy comes from Bytes of the caller's tensor. Unless N is 0, those are N elements
// that are converted. Returns whether this lane had to round one that it may not.
template <int Bytes, int N = 0>
RAPT_DEVICE bool pack_tile(const Move& move, const Walk& walk, const Tile& tile) {
  char* const row = own_row(move, tile);
  const bool scaled = N > 0 && core::is_quantized(move.own);
  bool rounded = false;
#pragma unroll 1
  for (int first = 0; first < steps_of(walk, tile); first += kInFlight) {
    Piece<Bytes> loaded[kInFlight];
    uint8_t scale_bytes[kInFlight] = {};
    if (N > 0 && walk.has_scale_bytes) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        scale_bytes[i] = load_scale_byte(move, walk, {move, tile, Spot(walk, first + i), N});
    }
    with_width<Bytes>(walk.width, [&]<class Width>(Width) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = Spot(walk, first + i)
                        .in_own<Bytes / Width::value>(
                            walk, tile, row, [](const char* from, int64_t step, int count) {
                              return load_piece<Width::value, Bytes>(from, step, count);
                            });
    });
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Spot spot(walk, first + i);
      Piece<kPieceBytes> piece;
      if constexpr (N == 0) {
        piece = loaded[i];
      } else {
        float values[N];
        widen(values, loaded[i], move.own.element);
        if (walk.has_scale_bytes) {
#pragma unroll
          for (float& value : values)
            value *= core::Format<core::Element::e8m0>::widen(scale_bytes[i]);
        } else if (scaled) {
          apply_scales(values, move, walk, {move, tile, spot, N});
        }
        piece = narrow(values, move.copy.element);
        if constexpr (N == 8) {
          if (move.must_be_exact) rounded |= has_changed(values, piece);
        }
      }
      if (spot.row < tile.rows) spot.in_copy(walk, tile) = piece;
    }
  }
  return rounded;
}

// The first lane to come here hands the sequence to the launch that reads in place.
RAPT_DEVICE void leave_in_place(const DerivedLengths& lengths, int32_t sequence) {
  if (const int32_t queries = atomicExch(lengths.copied_queries + sequence, 0); queries > 0)
    lengths.queries_in_place[sequence] = queries;
}

RAPT_DEVICE void pack(const Copy& copy, const Move& move, const Walk& walk, const Tile& tile) {
  const int from = core::bytes_of(move.own.element);
  const int to = core::bytes_of(move.copy.element);
  if (from == to)
    pack_tile<16>(move, walk, tile);
  else if (from == 2)
    pack_tile<8, 4>(move, walk, tile);
  else if (to == 4)
    pack_tile<4, 4>(move, walk, tile);
  else if (__any_sync(kWholeWarp, pack_tile<8, 8>(move, walk, tile)) && lane_id() == 0)
    leave_in_place(copy.lengths, tile.sequence);
}

RAPT_DEVICE void unpack(const Copy& copy, const Move& move, const Walk& walk, const Tile& tile) {
  const int32_t* in_place = copy.lengths.queries_in_place;
  if (in_place != nullptr && in_place[tile.sequence] > 0) return;
  char* const row = own_row(move, tile);
#pragma unroll 1
  for (int first = 0; first < steps_of(walk, tile); first += kInFlight) {
    Piece<kPieceBytes> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (const Spot spot(walk, first + i); spot.row < tile.rows)
        loaded[i] = spot.in_copy(walk, tile);
    with_width<kPieceBytes>(walk.width, [&]<class Width>(Width) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        Spot(walk, first + i)
            .in_own<kPieceBytes / Width::value>(
                walk, tile, row, [&](char* to, int64_t step, int count) {
                  store_piece<Width::value>(loaded[i], to, step, count);
                });
    });
  }
}

template <bool Packs>
__global__ __launch_bounds__(32 * kWarps, kCtasPerMultiprocessor) void repack_rows(
    const __grid_constant__ Arguments arguments) {
  const Copy& copy = arguments.copy;
  ptx::pdl_trigger_and_wait(arguments);
  // Warps take the tiles of all the moves in turn, heads fastest.
  int64_t index = blockIdx.x * kWarps + warp_id();
#pragma unroll 1
  for (int m = 0; m < copy.move_count; ++m) {
    const Move& move = copy.moves[m];
    const bool of_keys = Packs && move.of_keys;
    const auto side = of_keys ? &Tiles::keys : &Tiles::queries;
    const int64_t count =
        move.heads * (copy.entries != nullptr
                          ? copy.entries[copy.problem.batch].before.*side
                          : copy.problem.batch * (arguments.common.tiles().*side));
#pragma unroll 1
    for (; index < count; index += gridDim.x * kWarps) {
      int64_t number = index / move.heads;
      const auto head = static_cast<int32_t>(index - number * move.heads);
      const Entry entry = find_entry(arguments, side, number);
      const auto first = static_cast<int32_t>(number) * kTileTokens;
      const core::Sequence& sequence = entry.sequence;
      const Tile tile = of_keys ? find_keys(copy, move, entry, head, first)
                                : find_queries(move, sequence, head, first,
                                               Packs ? sequence.queries : sequence.rows);
      if (tile.rows == 0) continue;
      if constexpr (Packs)
        pack(copy, move, arguments.walks[m], tile);
      else
        unpack(copy, move, arguments.walks[m], tile);
    }
    index -= count;
  }
}

int32_t columns_per_scale(const core::Operand& operand) {
  switch (operand.scaling) {
    case core::Scaling::blocks_of_tokens: return 1;
    case core::Scaling::blocks_of_dims: return core::block_of(operand.element);
    case core::Scaling::fp8_blocks: return operand.block;
    default: return core::kMaxHeadSize;
  }
}

Walk walk_of(const Move& move) {
  const core::Operand& own = move.own;
  const int32_t bytes = core::bytes_of(own.element);
  const int32_t columns = kPieceBytes / core::bytes_of(move.copy.element);  // in a piece
  const auto offsets = static_cast<uint64_t>(own.outer_stride | own.head_stride | own.token_stride |
                                             move.dim | columns);
  const bool contiguous = own.dim_stride == 1;
  Walk walk;
  walk.width = contiguous
                   ? 1 << std::countr_zero(reinterpret_cast<uintptr_t>(own.data) | offsets * bytes)
                   : bytes;
  walk.step = contiguous ? walk.width : own.dim_stride * bytes;
  walk.accesses = move.dim * bytes / walk.width;
  walk.pieces = static_cast<int32_t>(move.copy.token_stride / columns);
  walk.by_pieces = Divisor(walk.pieces);
  walk.by_block = Divisor(columns_per_scale(own));
  walk.scales_differ = columns_per_scale(own) % columns != 0 && columns_per_scale(own) < move.dim;
  // Padding must stay zero even under a NaN scale.
  walk.has_scale_bytes = core::is_quantized(own) && own.scales.element == core::Element::e8m0 &&
                         !walk.scales_differ && move.dim % columns == 0;
  walk.by_columns = !contiguous && std::abs(own.token_stride) < std::abs(own.dim_stride);
  return walk;
}

template <bool Packs>
void launch_copy(const Copy& copy, int64_t most_keys, const core::Launch& launch) {
  const core::Problem& problem = copy.problem;
  Arguments arguments{.copy = copy};
  if (copy.entries == nullptr) arguments.common.sequence = core::find_sequence(problem, 0, {});
  int64_t tiles = 0;
  for (int m = 0; m < copy.move_count; ++m) {
    const Move& move = copy.moves[m];
    arguments.walks[m] = walk_of(move);
    const int64_t tokens = move.of_keys ? most_keys : problem.query_capacity();
    tiles += move.heads * (tokens / kTileTokens + problem.batch);
  }
  if (tiles == 0) return;
  const int64_t ctas =
      core::lesser<int64_t>(core::ceil_div<int64_t>(tiles, kWarps),
                            kCtasPerMultiprocessor * launch.device.multiprocessors);
  launch_kernel<repack_rows<Packs>>({ctas, 32 * kWarps}, arguments, launch);
}

}  // namespace

void launch_pack(const Copy& copy, int64_t most_keys, const core::Launch& launch) {
  launch_copy<true>(copy, most_keys, launch);
}

void launch_unpack(const Copy& copy, const core::Launch& launch) {
  launch_copy<false>(copy, 0, launch);
}

}  // namespace rapt::cuda::repack
