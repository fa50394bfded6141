// The pack that brings MXFP8 k and v to one scale for each head of a sequence. A first launch, the
// survey, reads only the block scales and finds the largest. The second shifts the values to it.
#include "cuda/collective/requantize.cuh"
#include "cuda/repack/byte_rows.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::repack {
namespace {

constexpr int kWarps = 8;
constexpr int kCtasPerMultiprocessor = 4;

// A head's scale stays so near 1 that no product of scales leaves float32's range.
constexpr uint32_t kLeastScale = ptx::kUnitScale - 60;
constexpr uint32_t kMostScale = ptx::kUnitScale + 60;

// In a v that is blocked along tokens, every block has a key whose number is a multiple of this.
constexpr int kTokensInHalfBlock = core::kScaleBlock / 2;

// Only the Hopper prefill takes these copies, and earlier chips lack the conversion to e4m3.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
constexpr bool kHasCode = false;
#else
constexpr bool kHasCode = true;
#endif

// How the rows of k or v are walked.
struct Walk {
  bool along_tokens = false;
  SmallDivisor pieces;      // in a row of the copy
  int32_t scale_loads = 0;  // in a row of scales: single bytes, or along tokens 8 at a time
  int32_t lane_bits = 0;    // 2^this lanes take one such row
};

struct Arguments {
  Copy copy;
  HeadScales scales;
  Walk walks[2];
};

// The survey gives each warp a run of one head's tiles, counted through the whole batch.
RAPT_DEVICE uint32_t tiles_in_run(const Arguments& arguments) {
  return max(core::ceil_div<uint32_t>(count_tiles(arguments.copy, true), arguments.scales.runs),
             1U);
}

// Each step to the next run or the next sequence takes the next place, so no two pairs share one.
RAPT_DEVICE uint8_t* maximum_of(const Arguments& arguments, int move, int32_t head,
                                int32_t sequence, uint32_t run) {
  const core::Problem& problem = arguments.copy.problem;
  const int64_t places = int64_t{problem.batch} + arguments.scales.runs;
  return arguments.scales.maxima + (move * problem.kv_heads + head) * places + sequence + run;
}

RAPT_DEVICE uint32_t largest_byte(uint2 bytes) {
  constexpr uint32_t kEven = 0x00FF00FF;
  const uint32_t pair = __vmaxu2(__vmaxu2(bytes.x & kEven, bytes.x >> 8 & kEven),
                                 __vmaxu2(bytes.y & kEven, bytes.y >> 8 & kEven));
  return max(pair & 0xFF, pair >> 16);
}

template <bool AlongTokens>
RAPT_DEVICE uint32_t largest_scale(const core::Problem& problem, const core::Operand& own,
                                   const Walk& walk, const core::Sequence& sequence, int32_t head,
                                   core::Range keys) {
  constexpr int kStep = AlongTokens ? kTokensInHalfBlock : 1;
  constexpr int kLoads = AlongTokens ? 4 : 8;  // in flight, in each lane
  const int column = min(lane_id() & (1 << walk.lane_bits) - 1, walk.scale_loads - 1);
  const uint8_t* bytes = scale_bytes(own) + (AlongTokens ? 8 : own.scales.dim_stride) * column;
  const int rows = core::ceil_div(keys.size() - 1, kStep) + 1;
  const int rows_in_load = 32 >> walk.lane_bits;
  uint32_t largest = 0;
#pragma unroll 1
  for (int first = 0; first < rows; first += 32) {
    const int key = keys.begin + min((first + lane_id()) * kStep, keys.size() - 1);
    const core::KeyPlace place = core::find_key(problem, sequence, key);
    const int64_t own_row = own.scales.offset(
        place.outer, head, AlongTokens ? place.token / core::kScaleBlock : place.token);
#pragma unroll 1
    for (int row = 0; row < min(rows - first, 32); row += kLoads * rows_in_load) {
      std::conditional_t<AlongTokens, uint2, uint32_t> loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint8_t* from =
            bytes + __shfl_sync(kWholeWarp, own_row, row + (32 * i + lane_id() >> walk.lane_bits));
        if constexpr (AlongTokens)
          loaded[i] = *reinterpret_cast<const uint2*>(from);
        else
          loaded[i] = *from;
      }
#pragma unroll
      for (const auto each : loaded) {
        if constexpr (AlongTokens)
          largest = max(largest, largest_byte(each));
        else
          largest = max(largest, each);
      }
    }
  }
  return __reduce_max_sync(kWholeWarp, largest);
}

__global__ __launch_bounds__(32 * kWarps, kCtasPerMultiprocessor) void survey_scales(
    const __grid_constant__ Arguments arguments) {
  if (!kHasCode) return;
  const Copy& copy = arguments.copy;
  const core::Problem& problem = copy.problem;
  ptx::pdl_trigger_and_wait(arguments);
  const uint32_t heads = problem.kv_heads;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < 2 * int64_t{problem.batch} * heads;
       i += gridDim.x * blockDim.x)
    arguments.scales.values[i] = 0;

  // Heads come fastest, since their scales most often share sectors.
  const uint32_t warp = blockIdx.x * kWarps + warp_id();
  const uint32_t head = warp % heads, move = warp / heads % 2, run = warp / heads / 2;
  const Walk& walk = arguments.walks[move];
  const uint32_t count = tiles_in_run(arguments);
  const uint32_t end = min((run + 1) * count, count_tiles(copy, true));
#pragma unroll 1
  for (uint32_t tile = run * count; tile < end;) {
    uint32_t within = tile;
    const Entry entry = find_entry(copy, true, within);
    const core::Sequence& sequence = entry.sequence;
    const uint32_t tiles = min(end - tile, static_cast<uint32_t>(entry.tiles().keys) - within);
    const int32_t first = sequence.keys.begin + within * kTileTokens;
    const core::Range keys{
        first, first + static_cast<int32_t>(min(tiles * kTileTokens, sequence.keys.end - first))};
    const core::Operand& own = copy.moves[move].own;
    const uint32_t largest = walk.along_tokens
                                 ? largest_scale<true>(problem, own, walk, sequence, head, keys)
                                 : largest_scale<false>(problem, own, walk, sequence, head, keys);
    if (lane_id() == 0) *maximum_of(arguments, move, head, sequence.index, run) = largest;
    tile += tiles;
  }
}

// The largest that the survey has found in a sequence whose tiles start at `first_tile`.
RAPT_DEVICE uint32_t head_scale(const Arguments& arguments, int move, int32_t head,
                                const Entry& entry, uint32_t first_tile) {
  const uint32_t count = tiles_in_run(arguments);
  const uint32_t last = (first_tile + static_cast<uint32_t>(entry.tiles().keys) - 1) / count;
  const uint8_t* maxima = maximum_of(arguments, move, head, entry.sequence.index, 0);
  uint32_t largest = kLeastScale;
#pragma unroll 4
  for (uint32_t run = first_tile / count + lane_id(); run <= last; run += 32)
    largest = max(largest, maxima[run]);
  return __reduce_max_sync(kWholeWarp, largest);
}

// Returns whether a piece that was not all zeros is left with nothing from 2^-3 up. In any other,
// no value has moved by more than 2^-7 of the piece's largest.
template <bool AlongTokens>
RAPT_DEVICE bool shift_tile(const Move& move, const Walk& walk, const Tile& tile, uint32_t common) {
  constexpr uint32_t kMagnitudes = 0x7F7F7F7F;
  constexpr uint32_t kHighExponents = 0x60606060;
  bool is_coarse = false;
  convert_byte_rows<kPieceBytes, AlongTokens>(move, tile, walk.pieces, [&](const auto& bytes) {
    uint32_t words[4], before = 0, after = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] =
          requantize(bytes.values.words[i], requantizing_factors(bytes.scales_of(2 * i), common),
                     requantizing_factors(bytes.scales_of(2 * i + 1), common));
      before |= bytes.values.words[i];
      after |= words[i];
    }
    is_coarse |= (after & kHighExponents) == 0 && (before & kMagnitudes) != 0;
    return uint4{words[0], words[1], words[2], words[3]};
  });
  return __any_sync(kWholeWarp, is_coarse);
}

__global__ __launch_bounds__(32 * kWarps, kCtasPerMultiprocessor) void requantize_rows(
    const __grid_constant__ Arguments arguments) {
  if (!kHasCode) return;
  const Copy& copy = arguments.copy;
  ptx::pdl_trigger_and_wait(arguments);
  const uint32_t heads = copy.problem.kv_heads;
  const uint32_t count = 2 * heads * count_tiles(copy, true);
#pragma unroll 1
  for (uint32_t index = blockIdx.x * kWarps + warp_id(); index < count;
       index += gridDim.x * kWarps) {
    const uint32_t head = index % heads, m = index / heads % 2, number = index / heads / 2;
    const Move& move = copy.moves[m];
    const Walk& walk = arguments.walks[m];
    uint32_t within = number;
    const Entry entry = find_entry(copy, true, within);
    const Tile tile = find_keys(copy, move, entry, head, within * kTileTokens);
    prefetch_byte_rows(move, tile);
    const uint32_t common = head_scale(arguments, m, head, entry, number - within);
    const bool is_coarse = walk.along_tokens ? shift_tile<true>(move, walk, tile, common)
                                             : shift_tile<false>(move, walk, tile, common);
    if (lane_id() != 0) continue;
    // The bits of positive floats are in their order, and so the infinite scale stays.
    const auto raise = [&](int of_move, float scale) {
      float* to =
          arguments.scales.of(copy.problem, of_move) + int64_t{tile.sequence} * heads + head;
      atomicMax(reinterpret_cast<uint32_t*>(to), __float_as_uint(scale));
    };
    if (within == 0) raise(m, __uint_as_float(common << 23));
    if (is_coarse || common > kMostScale) raise(0, INFINITY);
  }
}

Walk walk_of(const Move& move) {
  Walk walk{.along_tokens = move.own.scaling == core::Scaling::blocks_of_tokens,
            .pieces = SmallDivisor(pieces_in_row(move))};
  walk.scale_loads = core::ceil_div(move.dim, walk.along_tokens ? 8 : core::kScaleBlock);
  walk.lane_bits = std::bit_width(static_cast<uint32_t>(walk.scale_loads - 1));
  return walk;
}

}  // namespace

void launch_requantization(const Copy& copy, const HeadScales& scales, const core::Launch& launch) {
  const Arguments arguments{copy, scales, {walk_of(copy.moves[0]), walk_of(copy.moves[1])}};
  const int64_t heads = 2 * int64_t{copy.problem.kv_heads};
  launch_kernel<survey_scales>({core::ceil_div<int64_t>(heads * scales.runs, kWarps), 32 * kWarps},
                               arguments, launch);
  const int64_t ctas = core::ceil_div<int64_t>(heads * most_tiles(copy, copy.moves[0]), kWarps);
  launch_kernel<requantize_rows>(
      {core::lesser<int64_t>(ctas, kCtasPerMultiprocessor * launch.device.multiprocessors),
       32 * kWarps},
      arguments, launch);
}

}  // namespace rapt::cuda::repack
