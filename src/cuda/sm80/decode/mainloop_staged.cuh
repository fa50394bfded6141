// The decode that takes every option: K and V pass through stages in shared memory.
#pragma once

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/warp_attention.cuh"
#include "cuda/scheduler/decode_scheduler.cuh"

namespace rapt::cuda::decode {

// As many stages as fit in 99 KB, which is all that sm_86, sm_89 and sm_120 give a block. Before
// them lie Q, if it is shared, and the stage into which 8-bit ones are widened.
template <class V>
struct Shape {
  static constexpr int kQkDim = V::kQkDim;
  static constexpr int kVDim = V::kVDim;
  static constexpr int kKeys = kQkDim <= 64 ? 128 : kVDim <= 128 ? 64 : 32;
  static constexpr int kWarpKeys = core::greater(kKeys / kWarps, 16);
  using Stage = KeyValueStage<kKeys, kQkDim, kVDim>;
  using LoadedStage = KeyValueStage<kKeys, kQkDim, kVDim, V::kWidens ? 1 : 2>;
  // Beside the widest sums the registers have no room for Q, nor for the widest in two terms.
  static constexpr bool kSharedQueries = (V::kInputs == Inputs::two_terms ? kQkDim : kVDim) > 128;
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
  RAPT_DEVICE void load(const Job& job, const core::WorkTile& work, int first_row) {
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
  RAPT_DEVICE void widen_to_registers(const Job& job, const core::WorkTile& work, int first_row) {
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

template <class Variant>
class Staged {
  using Shape = decode::Shape<Variant>;
  using Stage = typename Shape::Stage;
  using LoadedStage = typename Shape::LoadedStage;
  using Loader = StageLoader<LoadedStage, kWarps>;
  // Beside the widest sums, no registers are left to keep addresses and scales in from tile to
  // tile.
  static constexpr bool kAnew = Variant::kWidens && Variant::kVDim > 128;

 public:
  using V = Variant;
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kCutCells = 3;
  static constexpr int kStageBytes = Shape::kSharedBytes;

  RAPT_DEVICE Staged(const Arguments& arguments, const core::WorkTile& work, char* memory)
      : arguments_(arguments),
        job_(arguments.job),
        work_(work),
        stages_(ptx::shared_address(memory) + Shape::kStagesAt),
        walk_(job_, work),
        loader_(job_, work, warp_id()),
        widener_(job_, work),
        queries_(ptx::shared_address(memory)) {}

  // Starts the last keys of a dense work on their way to the L2, which is safe at any time.
  RAPT_DEVICE void prefetch() const {
    constexpr int kBytes = LoadedStage::KeyTile::kElementBytes;
    const core::Problem& problem = job_.problem;
    const int64_t end =
        core::lesser<int64_t>(int64_t{work_.key_tiles.end} * kKeys, work_.sequence.keys.end);
    const int64_t key = end - 1 - threadIdx.x;
    if (problem.keys.storage != core::Storage::dense || key < work_.key_tiles.begin * kKeys) return;
    const auto prefetch_row = [&](const core::View& view, int dim) {
      const char* row =
          row_address<kBytes>(view, view.offset(work_.sequence.index, work_.kv_head, key));
#pragma unroll
      for (int byte = 0; byte < kBytes * V::kQkDim; byte += 128)
        ptx::prefetch_to_l2(row + byte, byte < kBytes * dim);
    };
    prefetch_row(problem.k, problem.qk_dim);
    prefetch_row(problem.v, problem.v_dim);
  }

  RAPT_DEVICE void start() {
    ahead_ = tile_ = walk_.below(job_, work_.key_tiles.end);
    if (walk_.holds(tile_)) {
      if (!kAnew) widener_.fetch(job_, work_, tile_);
      if (Shape::kSharedQueries) queries_.load(job_, work_, arguments_.first_row());
    }
#pragma unroll 1
    for (int stage = 0; stage < Shape::kStages; ++stage) load_next(stage);
    if (!Shape::kSharedQueries) queries_.load(job_, work_, arguments_.first_row());
  }

  RAPT_DEVICE void abandon() { ptx::cp_async_wait<0>(); }

  RAPT_DEVICE void run() {
    const int first_row = arguments_.first_row();
    const core::Range clear = clear_tiles<kKeys>(job_, work_);
    const int first_chunk = (warp_id() >> arguments_.row_warp_bits) * Shape::kWarpKeys;
    const int chunk_stride = (kWarps >> arguments_.row_warp_bits) * Shape::kWarpKeys;
    const bool has_rows = first_row < live_queries(work_).size() * job_.tiling.heads;
    const int end_key = has_rows ? work_.sequence.keys.end : 0;
    attention_.begin(job_, work_, first_row);
    for (int stage = 0; walk_.holds(tile_); stage = stage + 1 == Shape::kStages ? 0 : stage + 1) {
      const int first_key = tile_ * kKeys;
      const int keys = min(end_key - first_key, kKeys);
      const TileNeeds needs = walk_.needs(job_, clear, tile_);
      const Stage ready = V::kWidens ? Stage(stages_ - Stage::kBytes, 0) : Stage(stages_, stage);
      if constexpr (kAnew) {
        widener_ = {job_, work_};
        widener_.fetch(job_, work_, tile_);
      }
      tile_ = walk_.below(job_, tile_);
      ptx::cp_async_wait<Shape::kStages - 1>();
      __syncthreads();
      if constexpr (V::kWidens) {
        widener_.widen(job_, work_, first_key / kKeys, LoadedStage(stages_, stage), ready);
        load_next(stage);
        if (!kAnew && walk_.holds(tile_)) widener_.fetch(job_, work_, tile_);
      }
#pragma unroll 1
      for (int key = first_chunk; key < keys; key += chunk_stride)
        attention_.template attend<Shape::kWarpKeys>(job_, work_, first_row, queries_, ready, key,
                                                     first_key + key, needs);
      if constexpr (!V::kWidens) {
        __syncthreads();
        load_next(stage);
      }
    }
    attention_.finish(job_, work_);
    if constexpr (V::kWidens) __syncthreads();
  }

  RAPT_DEVICE core::SoftmaxState<float> weight(int half) const {
    return attention_.softmax[0].total(half);
  }

  RAPT_DEVICE void write_sums(int half, float* row) const {
#pragma unroll
    for (int n = 0; n < V::kVDim / 4; n += 2)
      reinterpret_cast<float2&>(row[first_column() + column_of(n)]) = {
          attention_.sums[0][element_of(half, n)], attention_.sums[0][element_of(half, n + 1)]};
  }

 private:
  RAPT_DEVICE void load_next(int stage) {
    if (walk_.holds(ahead_)) {
      (kAnew ? Loader(job_, work_, unhoisted(warp_id())) : loader_)
          .load(job_, work_, LoadedStage(stages_, stage), ahead_);
      ahead_ = walk_.below(job_, ahead_);
    }
    ptx::cp_async_commit();
  }

  const Arguments& arguments_;
  const Job& job_;
  const core::WorkTile& work_;
  const uint32_t stages_;
  const KeyWalk<V::kGeneral> walk_;
  const Loader loader_;
  StageWidener<V, Stage> widener_;
  QueryRows<V> queries_;
  WarpAttention<V, 1, V::kOperand == core::Element::f16> attention_;
  int tile_;
  int ahead_;
};

}  // namespace rapt::cuda::decode
