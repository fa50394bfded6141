// Decode on mma.sync. See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/kernels/sm80_decode_route.cuh"
#include "cuda/tile/counter.cuh"
#include "cuda/tile/warp_attention.cuh"

namespace rapt::cuda::decode {

inline constexpr int kMostRows = 16 * kWarps;

// As many stages as fit in 99 KB, which is all that sm_86, sm_89 and sm_120 give a block.
template <int QkDim, int VDim>
struct Shape {
  static constexpr int kQkDim = QkDim;
  static constexpr int kVDim = VDim;
  static constexpr int kKeys = QkDim <= 64 ? 128 : QkDim <= 128 ? 64 : 32;
  static constexpr int kWarpKeys = core::greater(kKeys / kWarps, 16);
  using Stage = KeyValueStage<kKeys, QkDim, VDim>;
  // Beside the widest sums, the registers have no room for Q.
  static constexpr bool kSharedQueries = VDim > 128;
  using Queries = SharedTile<kMostRows, QkDim>;
  static constexpr int kQueryBytes = kSharedQueries ? Queries::kBytes : 0;
  static constexpr int kStages = (96 * 1024 - kQueryBytes) / Stage::kBytes;
  static constexpr int kSharedBytes = kStages * Stage::kBytes + kQueryBytes;
};

// A warp's 16 rows of Q, as WarpAttention asks for them.
template <class Shape>
class QueryRows {
 public:
  // In shared memory they arrive with the first tile of keys.
  RAPT_DEVICE void load(const Job& job, const core::Work& work, uint32_t memory, int first_row) {
    if constexpr (Shape::kSharedQueries) {
      tile_ = {memory + Shape::kStages * Shape::Stage::kBytes + threadIdx.x / 32 * 16 * 128};
      tile_.template copy_rows<16>(0, query_row(job, work, first_row + lane_id() % 16),
                                   job.problem.qk_dim);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* row =
            reinterpret_cast<const uint32_t*>(query_row(job, work, lane_row(first_row, half)));
        const int columns = row != nullptr ? job.problem.qk_dim : 0;
#pragma unroll
        for (int block = 0; block < Shape::kQkDim / 8; ++block)
          registers_[2 * block + half] = 8 * block < columns ? row[4 * block + lane_id() % 4] : 0;
      }
    }
  }

  RAPT_DEVICE void operator()(uint32_t (&to)[4], int, int step) const {
    if constexpr (Shape::kSharedQueries) {
      ptx::load_matrices(to, tile_.fragment(0, step));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i] = registers_[4 * step + i];
    }
  }

 private:
  typename Shape::Queries tile_;
  uint32_t registers_[Shape::kQkDim / 4];
};

// Where the warps' results meet, in the stages' memory.
template <int VDim>
struct Meeting {
  float values[kWarps][16][VDim + 8];
  core::RowWeight<float> weights[kWarps][16];
};

template <int VDim, class Attention>
RAPT_DEVICE void meet_and_store(const Arguments& arguments, const core::Work& work,
                                const Attention& attention, Meeting<VDim>& meeting, int warp) {
  const Job& job = arguments.job;
  const int rows = work.queries.size() * job.tiling.heads;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (8 * half >= rows) break;
    const int row = lane_row(0, half);
    meeting.weights[warp][row] = attention.softmax[0].total(half);
#pragma unroll
    for (int n = 0; n < VDim / 4; n += 2)
      reinterpret_cast<float2&>(meeting.values[warp][row][first_column() + column_of(n)]) = {
          attention.sums[0][element_of(half, n)], attention.sums[0][element_of(half, n + 1)]};
  }
  __syncthreads();
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < rows * (VDim / 4); index += kThreads) {
    const uint32_t row = index / (VDim / 4);
    const int four = index % (VDim / 4);
    if (four >= fours_in_row(job)) continue;
    Piece<float> pieces[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const uint32_t wanted = row / 16 + (i << arguments.row_warp_bits);
      const uint32_t from = wanted % kWarps;
      const float4 values = reinterpret_cast<float4&>(meeting.values[from][row % 16][4 * four]);
      pieces[i] = {meeting.weights[from][row % 16], {values.x, values.y, values.z, values.w}};
      if (wanted != from) pieces[i].weight.sum = 0;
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
  const int first_row = (warp & ((1 << arguments.row_warp_bits) - 1)) * 16;
  const uint32_t stages = ptx::shared_address(memory);
  const KeyWalk<General> walk(job, work);
  const StageLoader<Stage, kWarps> loader(job, work, warp);
  QueryRows<Shape> queries;
  int tile = walk.below(job, work.key_tiles.end);
  int ahead = tile;
  const auto load_next = [&](int stage) {
    if (walk.holds(ahead)) {
      loader.load(job, work, Stage(stages, stage), ahead);
      ahead = walk.below(job, ahead);
    }
    ptx::commit_copies();
  };
  if (Shape::kSharedQueries && walk.holds(tile)) queries.load(job, work, stages, first_row);
#pragma unroll 1
  for (int stage = 0; stage < Shape::kStages; ++stage) load_next(stage);
  if (!Shape::kSharedQueries) queries.load(job, work, stages, first_row);
  while_loading();

  const core::Range clear = clear_tiles<Shape::kKeys>(job, work);
  const int first_chunk = (warp >> arguments.row_warp_bits) * Shape::kWarpKeys;
  const int chunk_stride = (kWarps >> arguments.row_warp_bits) * Shape::kWarpKeys;
  const int end_key =
      first_row < live_queries(work).size() * job.tiling.heads ? work.sequence.keys.end : 0;
  WarpAttention<E, General, 1, Shape::kVDim, E == core::Element::f16> attention;
  for (int stage = 0; walk.holds(tile); tile = walk.below(job, tile)) {
    const int first_key = tile * Shape::kKeys;
    const int keys = min(end_key - first_key, Shape::kKeys);
    const TileNeeds needs = walk.needs(job, clear, tile);
    ptx::await_copies<Shape::kStages - 1>();
    __syncthreads();
#pragma unroll 1
    for (int key = first_chunk; key < keys; key += chunk_stride)
      attention.template attend<Shape::kWarpKeys>(
          job, work, first_row, queries, Stage(stages, stage), key, first_key + key, needs);
    __syncthreads();
    load_next(stage);
    stage = stage + 1 == Shape::kStages ? 0 : stage + 1;
  }
  static_assert(sizeof(Meeting<Shape::kVDim>) <= Shape::kSharedBytes);
  meet_and_store(arguments, work, attention, *reinterpret_cast<Meeting<Shape::kVDim>*>(memory),
                 warp);
}

template <core::Element E, bool General, class Shape>
__global__ __launch_bounds__(kThreads,
                             2) void sm80_decode(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char stages[];
  const Job& job = arguments.job;
  ptx::admit_next_kernel();
  ptx::fetch_argument(arguments);
  Route<Shape::kKeys> route;
  const core::Segment& segment = route.segment();
  while (route.advance(arguments)) {
    const bool cut = arguments.teams.count > 0 && segment.work.parts > 1;
    const bool reports = cut && threadIdx.x == kThreads - 1;
    const auto finished = [&] {
      return Counter(job.counters, segment.first_block, segment.work.parts);
    };
    attend<E, General, Shape>(arguments, segment.work, stages, [&] {
      if (!reports) return;
      if (arguments.cuts != nullptr)
        arguments.cuts[2 * blockIdx.x + (segment.part == 0)] = segment;
      else
        finished().join();
    });
    __syncthreads();
    if (!cut || arguments.cuts != nullptr) continue;
    if (!__syncthreads_or(reports && finished().take_in_order() == segment.work.parts - 1U))
      continue;
    combine_segment<Shape::kVDim, 2 * kPartsAtOnce>(job, segment, threadIdx.x, kThreads);
    __syncthreads();
  }
}

}  // namespace rapt::cuda::decode
