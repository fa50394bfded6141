// Decode on mma.sync. See docs/kernels/sm80_decode.md.
#pragma once

#include "core/shares.hpp"
#include "cuda/tile/batch_scan.cuh"
#include "cuda/tile/combine.cuh"
#include "cuda/tile/counter.cuh"
#include "cuda/tile/warp_attention.cuh"

namespace rapt::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMostRows = 16 * kWarps;

// Three stages or more in under 99 KB, which is all that sm_86, sm_89 and sm_120 give a block.
template <int QkDim, int VDim>
struct Shape {
  static constexpr int kQkDim = QkDim;
  static constexpr int kVDim = VDim;
  static constexpr int kKeys = QkDim <= 64 ? 128 : QkDim <= 128 ? 64 : 32;
  static constexpr int kWarpKeys = core::greater(kKeys / kWarps, 16);
  using Stage = KeyValueStage<kKeys, QkDim, VDim>;
  static constexpr int kStages = 96 * 1024 / Stage::kBytes;
  static constexpr int kSharedBytes = kStages * Stage::kBytes;
};

struct Arguments {
  Job job;
  core::Teams teams;  // a count of 0 follows job.schedule in place of equal shares
  // If set, each block leaves its two cut segments here for combine_cuts. Otherwise the block that
  // finishes a lane last combines it.
  core::Segment* cuts = nullptr;
  int32_t row_warps = 1;  // warps side by side along the rows; the rest share out the keys
};

// Where the warps' results meet, in the stages' memory.
template <int VDim>
struct Meeting {
  float values[kWarps][16][VDim + 8];
  core::RowWeight<float> weights[kWarps][16];
};

template <class Shape>
RAPT_DEVICE void load_queries(uint32_t (&queries)[Shape::kQkDim / 4], const Job& job,
                              const core::Work& work, int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto* row =
        reinterpret_cast<const uint32_t*>(query_row(job, work, lane_row(first_row, half)));
    const int columns = row != nullptr ? job.problem.qk_dim : 0;
#pragma unroll
    for (int block = 0; block < Shape::kQkDim / 8; ++block)
      queries[2 * block + half] = 8 * block < columns ? row[4 * block + lane_id() % 4] : 0;
  }
}

template <int VDim, class Attention>
RAPT_DEVICE void meet_and_store(const Arguments& arguments, const core::Work& work,
                                const Attention& attention, Meeting<VDim>& meeting, int warp) {
  const Job& job = arguments.job;
  const int rows = work.queries.size() * job.tiling.heads;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row(0, half);
    const auto weight = attention.softmax[0].total(half);
    if (row >= rows) continue;
    if (lane_id() % 4 == 0) meeting.weights[warp][row] = weight;
#pragma unroll
    for (int n = 0; n < VDim / 4; n += 2)
      reinterpret_cast<float2&>(meeting.values[warp][row][first_column() + column_of(n)]) = {
          attention.sums[0][element_of(half, n)], attention.sums[0][element_of(half, n + 1)]};
  }
  __syncthreads();
  for (int index = threadIdx.x; index < rows * (VDim / 4); index += kThreads) {
    const int row = index / (VDim / 4);
    const int four = index % (VDim / 4);
    if (four >= fours_in_row(job)) continue;
    Piece<float> pieces[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const int from = row / 16 + i * arguments.row_warps;
      if (from >= kWarps) break;
      const float4 values = reinterpret_cast<float4&>(meeting.values[from][row % 16][4 * four]);
      pieces[i] = {meeting.weights[from][row % 16], {values.x, values.y, values.z, values.w}};
    }
    store_piece(job, work, row, four, Piece<float>::sum(pieces));
  }
}

// `while_loading` runs once the first loads are on their way.
template <core::Element E, bool General, class Shape, class Errand>
RAPT_DEVICE void attend(const Arguments& arguments, const core::Work& work, char* memory,
                        Errand while_loading) {
  using Stage = typename Shape::Stage;
  const Job& job = arguments.job;
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32));
  const uint32_t stages = ptx::shared_address(memory);
  const KeyWalk<General> walk(job, work);
  int tile = walk.below(job, work.key_tiles.end);
  int ahead = tile;
  const auto load_next = [&](int stage) {
    if (walk.holds(ahead)) {
      Stage(stages, stage).template load<kWarps>(job, work, ahead, warp);
      ahead = walk.below(job, ahead);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < Shape::kStages; ++stage) load_next(stage);

  const int first_row = warp % arguments.row_warps * 16;
  const int first_chunk = warp / arguments.row_warps * Shape::kWarpKeys;
  const int chunk_stride = kWarps / arguments.row_warps * Shape::kWarpKeys;
  const bool has_rows = first_row < live_queries(work).size() * job.tiling.heads;
  uint32_t queries[Shape::kQkDim / 4];
  load_queries<Shape>(queries, job, work, first_row);
  while_loading();
  const auto query_fragment = [&](uint32_t (&to)[4], int, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = queries[4 * step + i];
  };

  WarpAttention<E, General, 1, Shape::kVDim> attention;
  for (int stage = 0; walk.holds(tile); tile = walk.below(job, tile)) {
    const int first_key = tile * Shape::kKeys;
    const int keys = has_rows ? min(work.sequence.keys.end - first_key, Shape::kKeys) : 0;
    const TileNeeds needs = walk.needs(job, tile);
    ptx::await_copies<Shape::kStages - 1>();
    __syncthreads();
#pragma unroll 1
    for (int key = first_chunk; key < keys; key += chunk_stride)
      attention.template attend<Shape::kWarpKeys>(job, work, first_row, query_fragment,
                                                  Stage(stages, stage), key, first_key + key, needs);
    __syncthreads();
    load_next(stage);
    stage = stage + 1 == Shape::kStages ? 0 : stage + 1;
  }
  static_assert(sizeof(Meeting<Shape::kVDim>) <= Shape::kSharedBytes);
  meet_and_store(arguments, work, attention, *reinterpret_cast<Meeting<Shape::kVDim>*>(memory), warp);
}

// This thread's part of combining a cut lane, as number `thread` of `threads`.
template <int AtOnce>
RAPT_DEVICE void combine_segment(const Job& job, const core::Segment& segment, int thread,
                                 int threads) {
  const core::Work& work = segment.work;
  const int fours = live_queries(work).size() * job.tiling.heads * fours_in_row(job);
  int ways = combine_ways(work.parts);
  while (ways > 1 && ways * fours > threads) ways /= 2;
  for (int index = thread / ways; index < fours; index += threads / ways) {
    const int tile_row = index / fours_in_row(job);
    const Row row = find_row(job, work, tile_row);
    combine_four<float, AtOnce>(job,
                                {work.sequence, row.head, row.query, work.parts,
                                 segment.first_slot + tile_row, job.tiling.rows()},
                                index - tile_row * fours_in_row(job), ways);
  }
}

// Every block counts the batch's cells for itself, a run of sequences to each thread. Returns true
// in the one thread, if any, whose run holds the start of this block's share; it has the cursor.
RAPT_DEVICE bool find_share(const Arguments& arguments, core::ShareCursor& cursor) {
  const core::Problem& problem = arguments.job.problem;
  const auto [begin, end] = sequences_of_thread<kThreads>(problem.batch);
  cursor.before = tokens_before<kThreads>(problem, {begin, end});
  core::Cells mine, total;
  core::TokensBefore before = cursor.before;
#pragma unroll 1
  for (int index = begin; index < end; ++index) {
    mine = mine + core::cells_of(core::find_sequence(problem, index, before), arguments.job.tiling,
                                 arguments.teams);
    before = before + core::tokens_of(problem, index);
  }
  cursor.index = begin;
  cursor.sequence_cell = scan_block<kThreads>(mine, total).count;
  cursor.share = core::share_of(total, arguments.teams);
  cursor.cell = blockIdx.x / arguments.teams.members * cursor.share;
  cursor.end = core::lesser(cursor.cell + cursor.share, total.count);
  return cursor.sequence_cell <= cursor.cell && cursor.cell < cursor.sequence_cell + mine.count;
}

// Hands a block its segments, in shared memory. One thread, the guide, holds the block's place.
class Route {
 public:
  RAPT_DEVICE explicit Route(const Arguments& arguments) {
    if (arguments.teams.count == 0) {
      guide_ = threadIdx.x == 0;
      if (guide_) cursor() = {.cell = blockIdx.x, .end = arguments.job.items()};
      return;
    }
    core::ShareCursor found;
    guide_ = find_share(arguments, found);
    if (guide_) cursor() = found;
  }

  RAPT_DEVICE bool advance(const Arguments& arguments) const {
    const Job& job = arguments.job;
    const bool more = guide_ && !cursor().done();
    if (more && arguments.teams.count == 0) {
      segment().work = job.work(cursor().cell);
      cursor().cell += gridDim.x;
    } else if (more) {
      segment() = cursor().next(job.problem, job.tiling, arguments.teams, blockIdx.x);
    }
    return __syncthreads_or(more);
  }

  static RAPT_DEVICE core::Segment& segment() {
    __shared__ cub::Uninitialized<core::Segment> current;
    return current.Alias();
  }

 private:
  static RAPT_DEVICE core::ShareCursor& cursor() {
    __shared__ cub::Uninitialized<core::ShareCursor> place;
    return place.Alias();
  }

  bool guide_;
};

template <core::Element E, bool General, class Shape>
__global__ __launch_bounds__(kThreads, 2) void sm80_decode(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char stages[];
  const Job& job = arguments.job;
  ptx::await_earlier_kernels();
  if (arguments.cuts != nullptr && threadIdx.x < 2)
    arguments.cuts[2 * blockIdx.x + threadIdx.x].work.parts = 1;
  const Route route(arguments);
  const core::Segment& segment = Route::segment();
  while (route.advance(arguments)) {
    const bool cut = arguments.teams.count > 0 && segment.work.parts > 1;
    const bool counts = cut && arguments.cuts == nullptr && threadIdx.x == 0;
    const auto finished = [&] {
      return Counter(job.counters, segment.first_block, segment.work.parts);
    };
    attend<E, General, Shape>(arguments, segment.work, stages, [&] {
      if (counts) finished().join();
      if (cut && arguments.cuts != nullptr && threadIdx.x == 0)
        arguments.cuts[2 * blockIdx.x + (segment.part == 0)] = segment;
    });
    __syncthreads();
    if (!cut || arguments.cuts != nullptr) continue;
    bool last = false;
    if (counts) {
      __threadfence();
      last = finished().take() == segment.work.parts - 1U;
      __threadfence();
    }
    if (!__syncthreads_or(last)) continue;
    combine_segment<2 * kPartsAtOnce>(job, segment, threadIdx.x, kThreads);
    __syncthreads();
  }
}

// For lanes too large for one block to combine quickly: each part's block takes a slice.
inline constexpr int kCombineThreads = 256;

__global__ __launch_bounds__(kCombineThreads) void combine_cuts(
    const __grid_constant__ Arguments arguments) {
  ptx::await_earlier_kernels();
  const core::Segment segment = arguments.cuts[blockIdx.x];
  if (segment.work.parts > 1)
    combine_segment<kPartsAtOnce>(arguments.job, segment,
                                  segment.part * kCombineThreads + threadIdx.x,
                                  segment.work.parts * kCombineThreads);
}

}  // namespace rapt::cuda::decode
