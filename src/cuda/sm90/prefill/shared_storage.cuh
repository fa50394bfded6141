// What the Hopper prefill's warpgroups share: the pipelines, and what travels along with their
// tiles.
#pragma once

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/key_walk.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/scheduler/cta_planner.cuh"
#include "cuda/sm90/prefill/arguments.hpp"
#include "cuda/sm90/prefill/config.hpp"
#include "cuda/sm90/prefill/pipeline.cuh"

namespace rapt::cuda::sm90 {

// What the producer works out for each tile of K, so that consumers need no KeyWalk of their own.
struct StageFlags {
  // The tile's number fills the bits from kTile up.
  enum Bit { kLast, kMask, kEdge, kFlushes, kAddsOuter, kTile };

  uint32_t bits;

  static RAPT_DEVICE StageFlags of(int tile, AccumFlush due, TileNeeds needs, bool last) {
    return {uint32_t(tile) << kTile | due.adds_outer << kAddsOuter | due.flushes << kFlushes |
            needs.edge << kEdge | needs.mask << kMask | last << kLast};
  }
  RAPT_DEVICE bool has(Bit bit) const { return (bits & 1U << bit) != 0; }
  RAPT_DEVICE int tile() const { return static_cast<int>(bits >> kTile); }
  RAPT_DEVICE bool last() const { return has(kLast); }
  RAPT_DEVICE TileNeeds needs() const { return {has(kEdge), has(kMask)}; }
  RAPT_DEVICE AccumFlush flush() const { return {has(kAddsOuter), has(kFlushes)}; }

  // Not 0 if the tile needs more than its matmuls and exponentials.
  RAPT_DEVICE uint32_t extras() const {
    return bits & (1U << kMask | 1U << kEdge | 1U << kFlushes | 1U << kAddsOuter);
  }
};

struct alignas(32) StageMetadata {
  core::Corner corner;  // set for an edge tile
  StageFlags flags;
};

// A consumer that has none of the rows of a work tile that attends is `idle`.
enum class WorkKind : uint8_t { attends, idle, sees_nothing, end };

struct WorkSlot {
  core::WorkTile work;  // its key tiles end with one that the mask shows
  WorkKind kinds[3];    // for each consumer; the first is never idle
  bool stages_rows;
  bool reads_keys_once;
  bool has_large_products;  // as the FP8 guard finds
};

RAPT_DEVICE const WorkSlot& slot_of(const core::WorkTile& work) {
  return reinterpret_cast<const WorkSlot&>(work);
}

inline constexpr int kWorkSlots = 4;

// What the loader of K has no registers for.
struct Loading {
  core::Range interior;
  uint32_t first_at;  // the `at` of the work tile's first tile of K
};

// For a tile of V that TMA brings with rows beside the readable ones. Its loader clears those.
struct StrayValues {
  ptx::Barrier landed;
  uint32_t tiles;  // so far
  int16_t begin;   // of the readable rows
  int16_t end;
};

template <KernelTraits Traits>
struct SharedStorage {
  static constexpr int kScoreBytes = Traits.fp8_qk() ? 1 : 2;
  static constexpr bool kDequantizesKeys = Traits.path == InputPath::dequantized;
  // How many of a loader's lanes arrive on a full barrier. All do where converters' lanes read what
  // they copied.
  static constexpr int kLandingLanes = Traits.converts() ? 32 : 1;
  // Metadata is written before K's stage is empty, and read after it has been released.
  static constexpr int kMetadataSlots = Traits.mask_stages > 0 ? 4 : 8;  // masks leave little room
  static_assert(Traits.key_stages + kDequantizesKeys * Traits.byte_stages + 2 <= kMetadataSlots);

  using Queries =
      TilePipeline<SharedTile<Traits.rows(), Traits.qk_dim, kScoreBytes>, Traits.query_stages, 0>;
  using Keys = TilePipeline<SharedTile<Traits.keys, Traits.qk_dim, kScoreBytes>, Traits.key_stages,
                            Queries::kEnd>;
  using Values =
      TilePipeline<SharedTile<Traits.keys, Traits.v_dim>, Traits.value_stages, Keys::kEnd>;
  using Masks = TilePipeline<SharedTile<Traits.rows(), Traits.keys, Traits.only_hides ? 1 : 2>,
                             Traits.mask_stages, Values::kEnd>;
  using KeyBytes = TilePipeline<SharedTile<Traits.keys, Traits.qk_dim, 1>,
                                kDequantizesKeys * Traits.byte_stages, Masks::kEnd>;
  using ValueBytes =
      TilePipeline<SharedTile<Traits.keys, Traits.v_dim, 1>, Traits.byte_stages, KeyBytes::kEnd>;

  // Beside masks, its boxes are the second box of each of their stages, which booleans leave free.
  static constexpr bool kOutInMasks =
      Traits.mask_stages > 0 && !Traits.only_hides && Traits.v_dim > 64;
  using OutTile = SharedTile<(1 + kOutInMasks) * Traits.rows(), Traits.v_dim>;
  static_assert(!kOutInMasks || (OutTile::kBoxBytes == Masks::Tile::kBytes &&
                                 OutTile::kBoxes == Traits.mask_stages));

  char tiles[ValueBytes::kEnd + (Traits.stages_out && !kOutInMasks) * OutTile::kBytes];
  StageMetadata metadata_slots[kMetadataSlots];
  Queries queries;
  Keys keys;
  Values values;
  Masks masks;
  KeyBytes key_bytes;
  ValueBytes value_bytes;
  Pipeline<Traits.query_stages> requantized_queries;    // in the tiles of `queries`
  Pipeline<Traits.fp8_qk() ? kWorkSlots : 1> verdicts;  // the FP8 guard's, in the work slots
  Pipeline<kWorkSlots> work_pipeline;
  ptx::Barrier next_work_wanted;
  ptx::Barrier planned;
  StrayValues stray_values;
  WorkSlot work_slots[kWorkSlots];
  const char* row_lists[2][Traits.keys];  // for V and for K, where TMA cannot load a tile
  Loading loading;
  uint8_t scales_of_rows[kWorkSlots][Traits.fp8_qk() ? Traits.rows() : 1];  // of a requantised Q
  OwnPlan plan;
  Reach reaches[kWorkSlots];  // set only with key lists or ranges

  static RAPT_DEVICE bool dequantizes_queries(const core::Problem& problem) {
    return kDequantizesKeys && core::is_quantized(problem.q);
  }

  RAPT_DEVICE void init(const Arguments& arguments) {
    constexpr int kConsumers = 4 * Traits.consumers;  // both in warps
    constexpr int kConverters = 4;
    queries.init(kConsumers, dequantizes_queries(arguments.job.problem) ? kConverters : 1);
    keys.init(kConsumers, kDequantizesKeys ? kConverters : kLandingLanes);
    values.init(kConsumers, Traits.converts() ? kConverters : kLandingLanes);
    if (Traits.mask_stages > 0) masks.init(32 * kConsumers);
    if (kDequantizesKeys) key_bytes.init(32 * kConverters, kLandingLanes);
    if (Traits.converts()) value_bytes.init(32 * kConverters, kLandingLanes);
    if (Traits.fp8_qk()) requantized_queries.init(kConsumers, 32 * kConverters);
    if (Traits.fp8_qk()) verdicts.init(1);
    // Producer warps 1 and 2 read the work tiles, and so does warp 3 if it has a job.
    work_pipeline.init(32 * (kConsumers + kConverters * Traits.converters +
                             (arguments.stages_mask || Traits.fp8_qk() ? 3 : 2)));
    next_work_wanted.init(1);
    if (Traits.tuned_for_steps) planned.init(PlanScratch::kThreads);
    stray_values.landed.init(1);
    stray_values.tiles = 0;
    ptx::fence_proxy_async();
  }

  // No load writes the rows past the tiling's, and a NaN left there would slow its warp's softmax.
  RAPT_DEVICE void clear_spare_queries(const core::Tiling& tiling) {
    using Tile = typename Queries::Tile;
    const uint32_t byte = tiling.rows() * Tile::kSpan + 16 * threadIdx.x;
    if (byte >= Tile::kBoxBytes) return;
#pragma unroll
    for (int box = 0; box < Traits.query_stages * Tile::kBoxes; ++box)
      ptx::store_shared(queries.tile(0).address + box * Tile::kBoxBytes + byte, {});
    ptx::fence_proxy_async();
  }

  // Where K or V lands from device memory.
  template <bool IsKeys>
  RAPT_DEVICE auto& landing() {
    if constexpr (IsKeys && kDequantizesKeys)
      return key_bytes;
    else if constexpr (IsKeys)
      return keys;
    else if constexpr (Traits.converts())
      return value_bytes;
    else
      return values;
  }

  static RAPT_DEVICE bool plans(const Arguments& arguments) {
    return Traits.tuned_for_steps && arguments.plans;
  }
  static RAPT_DEVICE bool checks_pages(const Arguments& arguments) {
    return Traits.tuned_for_steps && arguments.checks_pages;
  }

  // In the tiles of K, before their first load.
  RAPT_DEVICE auto& plan_scratch() {
    static_assert(Queries::kEnd + sizeof(PlanScratch) <= sizeof tiles);
    return reinterpret_cast<PlanScratch&>(tiles[Queries::kEnd]);
  }

  RAPT_DEVICE OutTile out_tile() const {
    constexpr int kOffset = kOutInMasks ? Values::kEnd + Masks::Tile::kBoxBytes : ValueBytes::kEnd;
    return {ptx::shared_address(tiles) + kOffset};
  }

  RAPT_DEVICE StageMetadata& metadata(uint32_t key_at) {
    return metadata_slots[key_at % kMetadataSlots];
  }
  RAPT_DEVICE WorkSlot& work_slot(uint32_t at) { return work_slots[at % kWorkSlots]; }

  RAPT_DEVICE WorkKind wait_for_work(uint32_t at, int consumer = 0) {
    work_pipeline.consumer_wait(at);
    return static_cast<WorkKind>(warp_uniform(static_cast<int>(work_slot(at).kinds[consumer])));
  }

  RAPT_DEVICE void release_work(uint32_t at) {
    work_pipeline.consumer_release_by_lane(at);
    __syncwarp();
  }

  RAPT_DEVICE Reach& reach_of(const core::WorkTile& work) {
    return reaches[&slot_of(work) - work_slots];
  }

  RAPT_DEVICE uint8_t* row_scales(const core::WorkTile& work) {
    return scales_of_rows[&slot_of(work) - work_slots];
  }

  template <class Serve>
  RAPT_DEVICE void for_each_work_tile(Serve serve) {
    for (uint32_t at = 0;; ++at) {
      const WorkKind kind = wait_for_work(at);
      if (kind == WorkKind::end) return;
      serve(work_slot(at).work, kind == WorkKind::attends);
      release_work(at);
    }
  }
};

}  // namespace rapt::cuda::sm90
