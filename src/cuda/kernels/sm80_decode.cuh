// Decode on mma.sync. See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/kernels/sm80_decode_route.cuh"
#include "cuda/tile/counter.cuh"
#include "cuda/tile/warp_attention.cuh"
#include "cuda/tile/widen.cuh"

namespace rapt::cuda::decode {

inline constexpr int kMostRows = 16 * kWarps;

// As many stages as fit in 99 KB, which is all that sm_86, sm_89 and sm_120 give a block. Before
// them lie Q, if it is shared, and the stage into which 8-bit ones are widened.
template <class V>
struct Shape {
  static constexpr int kQkDim = V::kQkDim;
  static constexpr int kVDim = V::kVDim;
  static constexpr int kKeys = kQkDim <= 64 ? 128 : (V::kWidens ? kVDim : kQkDim) <= 128 ? 64 : 32;
  static constexpr int kWarpKeys = core::greater(kKeys / kWarps, 16);
  using Stage = KeyValueStage<kKeys, kQkDim, kVDim>;
  using LoadedStage = KeyValueStage<kKeys, kQkDim, kVDim, V::kWidens ? 1 : 2>;
  // Beside the widest sums, the registers have no room for Q.
  static constexpr bool kSharedQueries = kVDim > 128;
  using Queries = SharedTile<kMostRows, kQkDim>;
  static constexpr int kWidenedAt = kSharedQueries ? Queries::kBytes : 0;
  static constexpr int kStagesAt = kWidenedAt + (V::kWidens ? Stage::kBytes : 0);
  static constexpr int kStages = (96 * 1024 - kStagesAt) / LoadedStage::kBytes;
  static constexpr int kSharedBytes = kStagesAt + kStages * LoadedStage::kBytes;
};

// A warp's 16 rows of Q, as WarpAttention asks for them.
template <class V>
class QueryRows {
  using Shape = decode::Shape<V>;

 public:
  RAPT_DEVICE explicit QueryRows(uint32_t memory)
      : tile_(typename Shape::Queries{memory}.from_row(threadIdx.x / 32 * 16)) {}

  // In shared memory they arrive with the first tile of keys.
  RAPT_DEVICE void load(const Job& job, const core::Work& work, int first_row) {
    if constexpr (Shape::kSharedQueries) {
      load_warp_queries<V, 16>(job, work, first_row, tile_);
    } else if (V::kInputs == Inputs::widened && core::is_quantized(job.problem.q)) {
      if constexpr (V::kInputs == Inputs::widened) widen_to_registers(job, work, first_row);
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
  // By way of the widened stage, which is still free.
  RAPT_DEVICE void widen_to_registers(const Job& job, const core::Work& work, int first_row) {
    static_assert(Shape::Queries::kBytes <= Shape::kStagesAt);
    widen_queries<V::kElement, 16, 32>(job, work, first_row, tile_);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < Shape::kQkDim / 16; ++step)
      ptx::load_matrices(registers_ + 4 * step, tile_.fragment(0, step));
  }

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
template <class V, class Errand>
RAPT_DEVICE void attend(const Arguments& arguments, const core::Work& work, char* memory,
                        Errand while_loading) {
  using Shape = Shape<V>;
  using Stage = typename Shape::Stage;
  using LoadedStage = typename Shape::LoadedStage;
  const Job& job = arguments.job;
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32));
  const int first_row = (warp & ((1 << arguments.row_warp_bits) - 1)) * 16;
  const uint32_t stages = ptx::shared_address(memory) + Shape::kStagesAt;
  const KeyWalk<V::kGeneral> walk(job, work);
  const StageLoader<LoadedStage, kWarps> loader(job, work, warp);
  StageWidener<V, Stage> widener;
  QueryRows<V> queries(ptx::shared_address(memory));
  int tile = walk.below(job, work.key_tiles.end);
  int ahead = tile;
  const auto load_next = [&](int stage) {
    if (walk.holds(ahead)) {
      loader.load(job, work, LoadedStage(stages, stage), ahead);
      ahead = walk.below(job, ahead);
    }
    ptx::commit_copies();
  };
  if (walk.holds(tile)) {
    widener.fetch(job, work, tile);
    if (Shape::kSharedQueries) queries.load(job, work, first_row);
  }
#pragma unroll 1
  for (int stage = 0; stage < Shape::kStages; ++stage) load_next(stage);
  if (!Shape::kSharedQueries) queries.load(job, work, first_row);
  while_loading();

  const core::Range clear = clear_tiles<Shape::kKeys>(job, work);
  const int first_chunk = (warp >> arguments.row_warp_bits) * Shape::kWarpKeys;
  const int chunk_stride = (kWarps >> arguments.row_warp_bits) * Shape::kWarpKeys;
  const int end_key =
      first_row < live_queries(work).size() * job.tiling.heads ? work.sequence.keys.end : 0;
  WarpAttention<V, 1, V::kOperand == core::Element::f16> attention(job, work, first_row);
  for (int stage = 0; walk.holds(tile);) {
    const int first_key = tile * Shape::kKeys;
    const int keys = min(end_key - first_key, Shape::kKeys);
    const TileNeeds needs = walk.needs(job, clear, tile);
    const Stage ready = V::kWidens ? Stage(stages - Stage::kBytes, 0) : Stage(stages, stage);
    tile = walk.below(job, tile);
    ptx::await_copies<Shape::kStages - 1>();
    __syncthreads();
    if constexpr (V::kWidens) {
      widener.widen(job, LoadedStage(stages, stage), ready);
      if (walk.holds(tile)) widener.fetch(job, work, tile);
      load_next(stage);
    }
#pragma unroll 1
    for (int key = first_chunk; key < keys; key += chunk_stride)
      attention.template attend<Shape::kWarpKeys>(job, work, first_row, queries, ready, key,
                                                  first_key + key, needs);
    if constexpr (!V::kWidens) {
      __syncthreads();
      load_next(stage);
    }
    stage = stage + 1 == Shape::kStages ? 0 : stage + 1;
  }
  attention.finish(job, work);
  if constexpr (V::kWidens) __syncthreads();
  static_assert(sizeof(Meeting<Shape::kVDim>) <= Shape::kSharedBytes);
  meet_and_store(arguments, work, attention, *reinterpret_cast<Meeting<Shape::kVDim>*>(memory),
                 warp);
}

template <class V>
__global__ __launch_bounds__(kThreads,
                             2) void sm80_decode(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char stages[];
  const Job& job = arguments.job;
  ptx::admit_next_kernel();
  ptx::fetch_argument(arguments);
  Route<Shape<V>::kKeys> route;
  const core::Segment& segment = route.segment();
  while (route.advance(arguments)) {
    const bool cut = arguments.teams.count > 0 && segment.work.parts > 1;
    const bool reports = cut && threadIdx.x == kThreads - 1;
    const auto finished = [&] {
      return Counter(job.counters, segment.first_block, segment.work.parts);
    };
    attend<V>(arguments, segment.work, stages, [&] {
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
    combine_segment<V::kVDim, 2 * kPartsAtOnce>(job, segment, threadIdx.x, kThreads);
    __syncthreads();
  }
}

}  // namespace rapt::cuda::decode
