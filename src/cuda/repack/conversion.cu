// The pack for inputs that are converted, or whose rows are not contiguous. A warp takes a tile at
// a time. Each lane finds one of the rows, and then all lanes walk the tile's pieces.
#include "cuda/collective/dequantize.cuh"
#include "cuda/repack/byte_rows.cuh"
#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::repack {
namespace {

constexpr int kWarps = 8;
constexpr int kCtasPerMultiprocessor = 4;
constexpr int kInFlight = 4;  // pieces, in each lane

// How a move walks the rows of the caller's tensor.
struct Walk {
  int64_t step = 0;      // bytes from one access to the next
  int32_t width = 0;     // bytes of an access
  int32_t accesses = 0;  // in a row
  int32_t pieces = 0;    // in a row of the copy
  SmallDivisor by_pieces;
  SmallDivisor by_block;         // from a column to its scale
  bool scales_differ = false;    // inside a piece
  bool has_scale_bytes = false;  // each piece has one, in E8M0
  bool has_byte_rows = false;    // it can take the quick walk, into 16 bits
  bool by_columns = false;  // tokens are innermost, so neighbouring lanes take neighbouring rows
};

struct Arguments {
  Copy copy;
  Walk walks[kMostMoves];
};

// A lane's piece in one step of the walk.
struct Spot {
  int row;
  int piece;

  RAPT_DEVICE Spot(const Walk& walk, int step) {
    const int index = 32 * step + lane_id();
    row = walk.by_pieces.quotient(index);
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
    return row + walk.by_block.quotient(first + element) * move.own.scales.dim_stride;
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

template <core::Element E, bool AlongTokens = false>
RAPT_DEVICE void widen_tile(const Move& move, const Walk& walk, const Tile& tile) {
  prefetch_byte_rows(move, tile);
  convert_byte_rows<8, AlongTokens>(move, tile, walk.by_pieces, [&](const auto& bytes) {
    const auto factors = [&](int pair) {
      return ptx::scales_in_bf16(bytes.scales_of(pair) & 0xFF, bytes.scales_of(pair) >> 16);
    };
    return detail::dequantize_eight<E>(move.own.element,
                                       {bytes.values.words[0], bytes.values.words[1]},
                                       {factors(0), factors(1), factors(2), factors(3)});
  });
}

// The first lane to come here hands the sequence to the launch that reads in place.
RAPT_DEVICE void leave_in_place(const DerivedLengths& lengths, int32_t sequence) {
  if (const int32_t queries = atomicExch(lengths.copied_queries + sequence, 0); queries > 0)
    lengths.queries_in_place[sequence] = queries;
}

RAPT_DEVICE void pack(const Copy& copy, const Move& move, const Walk& walk, const Tile& tile) {
  const int from = core::bytes_of(move.own.element);
  const int to = core::bytes_of(move.copy.element);
  if (walk.has_byte_rows && move.copy.element == core::Element::f16)
    widen_tile<core::Element::f16>(move, walk, tile);
  else if (walk.has_byte_rows && move.own.scaling == core::Scaling::blocks_of_tokens)
    widen_tile<core::Element::bf16, true>(move, walk, tile);
  else if (walk.has_byte_rows)
    widen_tile<core::Element::bf16>(move, walk, tile);
  else if (from == to)
    pack_tile<16>(move, walk, tile);
  else if (from == 2)
    pack_tile<8, 4>(move, walk, tile);
  else if (to == 4)
    pack_tile<4, 4>(move, walk, tile);
  else if (__any_sync(kWholeWarp, pack_tile<8, 8>(move, walk, tile)) && lane_id() == 0)
    leave_in_place(copy.lengths, tile.sequence);
}

__global__ __launch_bounds__(32 * kWarps, kCtasPerMultiprocessor) void convert_rows(
    const __grid_constant__ Arguments arguments) {
  const Copy& copy = arguments.copy;
  ptx::pdl_trigger_and_wait(arguments);
  // Warps take the tiles of all the moves in turn, heads fastest.
  uint32_t index = blockIdx.x * kWarps + warp_id();
#pragma unroll 1
  for (int m = 0; m < copy.move_count; ++m) {
    const Move& move = copy.moves[m];
    const uint32_t heads = move.heads;
    const uint32_t count = heads * count_tiles(copy, move.of_keys);
#pragma unroll 1
    for (; index < count; index += gridDim.x * kWarps) {
      const Tile tile = find_tile<true>(copy, move, index / heads, index % heads);
      if (tile.rows > 0) pack(copy, move, arguments.walks[m], tile);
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

// FP8 that keeps its head's scale, or MXFP8 that becomes bfloat16.
bool has_byte_rows(const Move& move) {
  const core::Operand& own = move.own;
  if (core::bytes_of(own.element) != 1 || core::bytes_of(move.copy.element) != 2 ||
      access_bytes(move) != 8 || move.dim == 0 || move.must_be_exact)
    return false;
  return own.scaling == core::Scaling::blocks_of_tokens
             ? has_aligned_rows(own.scales, 8)
             : own.scaling == core::Scaling::none || own.scaling == core::Scaling::blocks_of_dims;
}

Walk walk_of(const Move& move) {
  const core::Operand& own = move.own;
  const int32_t bytes = core::bytes_of(own.element);
  const int32_t columns = kPieceBytes / core::bytes_of(move.copy.element);  // in a piece
  Walk walk;
  walk.width = access_bytes(move);
  walk.step = own.dim_stride == 1 ? walk.width : own.dim_stride * bytes;
  walk.accesses = move.dim * bytes / walk.width;
  walk.pieces = pieces_in_row(move);
  walk.by_pieces = SmallDivisor(walk.pieces);
  walk.by_block = SmallDivisor(columns_per_scale(own));
  walk.scales_differ = columns_per_scale(own) % columns != 0 && columns_per_scale(own) < move.dim;
  // Padding must stay zero even under a NaN scale.
  walk.has_scale_bytes = core::is_quantized(own) && own.scales.element == core::Element::e8m0 &&
                         !walk.scales_differ && move.dim % columns == 0;
  walk.has_byte_rows = has_byte_rows(move);
  walk.by_columns = has_tokens_innermost(own);
  return walk;
}

}  // namespace

void launch_conversion(const Copy& copy, const core::Launch& launch) {
  Arguments arguments{.copy = copy};
  int64_t tiles = 0;
  for (int m = 0; m < copy.move_count; ++m) {
    arguments.walks[m] = walk_of(copy.moves[m]);
    tiles += copy.moves[m].heads * most_tiles(copy, copy.moves[m]);
  }
  const int64_t ctas =
      core::lesser<int64_t>(core::ceil_div<int64_t>(tiles, kWarps),
                            kCtasPerMultiprocessor * launch.device.multiprocessors);
  launch_kernel<convert_rows>({ctas, 32 * kWarps}, arguments, launch);
}

}  // namespace rapt::cuda::repack
