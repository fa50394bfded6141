// Decode's staged main loop, which serves every feature. K and V pass through a cp.async pipeline
// in shared memory. Key tiles are taken from last to first.
#pragma once

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/warp_attention.cuh"
#include "cuda/sm80/decode/narrow_loads.cuh"

namespace rapt::cuda::decode {

// Only the 16-bit variants that have score modifiers also have the code for narrow loads.
template <class V>
RAPT_DEVICE bool loads_narrowly(const DecodeJob& decode) {
  return V::kHasModifiers && !V::kDequantizes && decode.narrow_loads;
}

// A warp's 16 rows of Q, as WarpAttention asks for them.
template <class V>
class QueryRows {
  using Config = StagedConfig<V>;

 public:
  RAPT_DEVICE explicit QueryRows(uint32_t memory)
      : tile_(typename Config::Queries{memory}.from_row(threadIdx.x / 32 * 16)) {}

  // In shared memory they arrive with the first tile of keys.
  RAPT_DEVICE void load(const DecodeJob& decode, const core::WorkTile& work) {
    const Job& job = decode.job;
    const int first_row = decode.first_row();
    if (loads_narrowly<V>(decode)) [[unlikely]] {
      gather(job, work, first_row, decode.ends.q);
    } else if constexpr (Config::kSharedQueries) {
      load_warp_queries<V, 16>(job, work, first_row, tile_);
    } else if (V::kInputPath == InputPath::dequantized && core::is_quantized(job.problem.q)) {
      if constexpr (V::kInputPath == InputPath::dequantized)
        dequantize_to_registers(job, work, first_row);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto* row = reinterpret_cast<const uint32_t*>(
            query_row(job, work, Fragment::tile_row(first_row, r)));
        const int columns = row != nullptr ? job.problem.qk_dim : 0;
#pragma unroll
        for (int block = 0; block < Config::kQkDim / 8; ++block)
          registers_[2 * block + r] = 8 * block < columns ? row[4 * block + lane_id() % 4] : 0;
      }
    }
  }

  // Before the first use.
  RAPT_DEVICE void realign() const {
    if (!Config::kSharedQueries || !__any_sync(kWholeWarp, early_bytes_ != 0)) return;
    ptx::cp_async_wait<Config::kStages - 1>();
    __syncwarp();
    realign_rows<16>(tile_, 0, early_bytes_);
  }

  RAPT_DEVICE void operator()(uint32_t (&to)[4], int, int step) const {
    if constexpr (Config::kSharedQueries) {
      ptx::load_matrices(to, tile_.fragment(0, step));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i] = registers_[4 * step + i];
    }
  }

 private:
  RAPT_DEVICE void gather(const Job& job, const core::WorkTile& work, int first_row,
                          uintptr_t end) {
    const int64_t stride = job.problem.q.dim_stride;
    if constexpr (Config::kSharedQueries) {
      early_bytes_ =
          load_narrow_rows<16>(tile_, 0, query_row(job, work, first_row + lane_id() % 16),
                               job.problem.qk_dim, stride, end);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const char* row = query_row(job, work, Fragment::tile_row(first_row, r));
#pragma unroll
        for (int block = 0; block < Config::kQkDim / 8; ++block)
          registers_[2 * block + r] = gather_pair(row, stride, 8 * block + Fragment::first_column(),
                                                  row != nullptr ? job.problem.qk_dim : 0);
      }
    }
  }

  // By way of the stage for dequantised tiles, which is still free.
  RAPT_DEVICE void dequantize_to_registers(const Job& job, const core::WorkTile& work,
                                           int first_row) {
    static_assert(Config::Queries::kBytes <= Config::kStagesAt);
    dequantize_queries<V::kElement, 16, 32>(job, work, first_row, tile_);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < Config::kQkDim / 16; ++step)
      ptx::load_matrices(registers_ + 4 * step, tile_.fragment(0, step));
  }

  typename Config::Queries tile_;
  uint32_t early_bytes_ = 0;
  uint32_t registers_[Config::kQkDim / 4];
};

template <class Variant>
class StagedMainloop {
  using Config = StagedConfig<Variant>;
  using Stage = typename Config::Stage;
  using LoadedStage = typename Config::LoadedStage;
  using Loader = StageLoader<LoadedStage, kWarps, true>;
  using Narrow = NarrowLoader<LoadedStage, Config::kStages>;
  // Where Q has no room in the registers, none is left to keep addresses and scales from tile
  // to tile. They are then worked out again for each.
  static constexpr bool kRecomputes = Variant::kDequantizes && Config::kSharedQueries;

 public:
  using V = Variant;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kResidentCtas = 2;
  static constexpr int kSplitCost = 3;
  static constexpr bool kChecksPages = false;
  static constexpr bool kRunsOn = false;  // the reduction takes the stages' memory
  static constexpr int kStageBytes = Config::kSharedBytes;

  RAPT_DEVICE StagedMainloop(const DecodeJob& decode, const core::WorkTile& work, char* memory)
      : decode_(decode),
        job_(decode.job),
        work_(work),
        stages_(ptx::shared_address(memory) + Config::kStagesAt),
        walk_(job_, work),
        loader_(job_, work, warp_id()),
        dequantizer_(job_, work),
        queries_(ptx::shared_address(memory)) {}

  // Fills the pipeline.
  RAPT_DEVICE void start() {
    ahead_ = tile_ = walk_.below(job_, work_.key_tiles.end);
    if (walk_.holds(tile_)) {
      if (!kRecomputes) dequantizer_.fetch(job_, work_, tile_);
      if (Config::kSharedQueries) queries_.load(decode_, work_);
    }
#pragma unroll 1
    for (int stage = 0; stage < Config::kStages; ++stage) load_next(stage);
    if (!Config::kSharedQueries) queries_.load(decode_, work_);
  }

  RAPT_DEVICE void abandon() { ptx::cp_async_wait<0>(); }

  RAPT_DEVICE void run() {
    const int first_row = decode_.first_row();
    const core::Range interior = interior_tiles<kKeys>(job_, work_);
    const int first_chunk = (warp_id() >> decode_.row_warp_bits) * Config::kWarpKeys;
    const int chunk_stride = (kWarps >> decode_.row_warp_bits) * Config::kWarpKeys;
    const bool has_rows = first_row < live_queries(work_).size() * job_.tiling.heads;
    const int end_key = has_rows ? work_.sequence.keys.end : 0;
    if (loads_narrowly<V>(decode_)) [[unlikely]]
      queries_.realign();
    attention_.begin(job_, work_, first_row);
    for (int stage = 0; walk_.holds(tile_); stage = stage + 1 == Config::kStages ? 0 : stage + 1) {
      const int first_key = tile_ * kKeys;
      const int keys = min(end_key - first_key, kKeys);
      const TileNeeds needs = walk_.needs(job_, interior, tile_);
      const Stage ready =
          V::kDequantizes ? Stage(stages_ - Stage::kBytes, 0) : Stage(stages_, stage);
      if constexpr (kRecomputes) {
        dequantizer_ = {job_, work_};
        dequantizer_.fetch(job_, work_, tile_);
      }
      tile_ = walk_.below(job_, tile_);

      // Wait for this tile. An 8-bit stage is free again once it has been dequantised.
      ptx::cp_async_wait<Config::kStages - 1>();
      if constexpr (!V::kDequantizes) {
        if (loads_narrowly<V>(decode_)) [[unlikely]]
          Narrow::realign(stages_, stage);
      }
      __syncthreads();
      if constexpr (V::kDequantizes) {
        dequantizer_.dequantize(job_, work_, first_key / kKeys, LoadedStage(stages_, stage), ready);
        load_next(stage);
        if (!kRecomputes && walk_.holds(tile_)) dequantizer_.fetch(job_, work_, tile_);
      }

      // QK, softmax and PV over the warp's own keys of the tile.
#pragma unroll 1
      for (int key = first_chunk; key < keys; key += chunk_stride)
        attention_.template attend<Config::kWarpKeys>(job_, work_, first_row, queries_, ready, key,
                                                      first_key + key, needs);
      if constexpr (!V::kDequantizes) {
        __syncthreads();
        load_next(stage);
      }
    }
    attention_.finish(job_, work_);
    if constexpr (V::kDequantizes) __syncthreads();
  }

  RAPT_DEVICE core::SoftmaxState<float> state(int r) const {
    return attention_.softmax[0].state(r);
  }

  RAPT_DEVICE void write_o_accum(int r, float* row) const {
#pragma unroll
    for (int n = 0; n < V::kVDim / 4; n += 2)
      reinterpret_cast<float2&>(row[Fragment::first_column() + Fragment::column(n)]) = {
          attention_.o_accum[0][Fragment::index(r, n)],
          attention_.o_accum[0][Fragment::index(r, n + 1)]};
  }

 private:
  RAPT_DEVICE void load_next(int stage) {
    if (walk_.holds(ahead_)) {
      if (!loads_narrowly<V>(decode_)) [[likely]]
        (kRecomputes ? Loader(job_, work_, hint::no_hoist(warp_id())) : loader_)
            .load(job_, work_, LoadedStage(stages_, stage), ahead_);
      else if constexpr (!V::kDequantizes)
        Narrow::load(decode_, work_, stages_, stage, ahead_);
      ahead_ = walk_.below(job_, ahead_);
    }
    ptx::cp_async_commit();
  }

  const DecodeJob& decode_;
  const Job& job_;
  const core::WorkTile& work_;
  const uint32_t stages_;
  const KeyWalk<V::kHasModifiers> walk_;
  const Loader loader_;
  StageDequantizer<V, Stage> dequantizer_;
  QueryRows<V> queries_;
  WarpAttention<V, 1, V::kOperand == core::Element::f16> attention_;
  int tile_;
  int ahead_;
};

}  // namespace rapt::cuda::decode
