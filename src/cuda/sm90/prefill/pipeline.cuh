// What the Hopper prefill's warpgroups share. See docs/kernels/sm90_prefill.md.
#pragma once

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/key_walk.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/prefill/arguments.hpp"

namespace rapt::cuda::sm90 {

// How the inputs reach the matmuls. All but the first need converters, and widen V.
enum class Feed {
  halves,
  widened,   // K is widened too, and so is an 8-bit Q
  fp8,       // Q and K go to FP8 matmuls as they are
  levelled,  // they do so once each tile's blocks have been brought to one scale
};

struct KernelTraits {
  int qk_dim;
  int v_dim;
  int keys;
  int groups = 2;  // consumer warpgroups, of 64 rows each
  int key_stages = 2;
  int value_stages = 2;
  int query_stages = 1;
  bool queries_in_registers = false;
  bool chain = false;  // whether a work's first matmul runs with the last one of the work before
  int mask_stages = 0;
  Feed feed = Feed::halves;
  int byte_stages = 0;  // for tiles that wait to be widened
  int producer_registers = 40;
  int converters = 0;  // warpgroups; of two, the first has K and the second V
  int converter_registers = 0;

  RAPT_SHARED constexpr bool converts() const { return feed != Feed::halves; }
  RAPT_SHARED constexpr bool fp8_scores() const { return feed >= Feed::fp8; }
  // Where the softmax is the bound, waiting for a turn only lengthens it.
  RAPT_SHARED constexpr bool takes_turns() const { return feed != Feed::fp8; }
  RAPT_SHARED constexpr int rows() const { return 64 * groups; }
  RAPT_SHARED constexpr int warpgroups() const { return groups + 1 + converters; }
  RAPT_SHARED constexpr int threads() const { return 128 * warpgroups(); }
  RAPT_SHARED constexpr int consumer_registers() const {
    const int all = 65536 / threads() / 8 * 8 * warpgroups();
    return (all - producer_registers - converters * converter_registers) / groups / 8 * 8;
  }
};

// A ring of buffers. `at` counts those that have gone through it.
template <int Slots>
class Pipeline {
 public:
  static_assert((Slots & (Slots - 1)) == 0, "the count may wrap");
  static RAPT_DEVICE uint32_t slot(uint32_t at) { return at % Slots; }

  RAPT_DEVICE void init(int releases, int arrivals = 1) {
    for (int slot = 0; slot < Slots; ++slot) {
      full_[slot].init(arrivals);
      free_[slot].init(releases);
    }
  }

  RAPT_DEVICE ptx::Barrier& full(uint32_t at) { return full_[slot(at)]; }
  RAPT_DEVICE void await_full(uint32_t at) { full(at).wait(at / Slots % 2); }
  RAPT_DEVICE void await_free(uint32_t at) { free_[slot(at)].wait(at / Slots % 2 ^ 1); }
  RAPT_DEVICE void release(uint32_t at) {
    if (lane_id() == 0) free_[slot(at)].arrive();
  }

  // For what each lane reads for itself. racecheck does not let one lane speak for the others.
  RAPT_DEVICE void release_by_lane(uint32_t at) { free_[slot(at)].arrive(); }

  // Hands the warp's own stores to the matmuls.
  RAPT_DEVICE void publish(uint32_t at) {
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0) full(at).arrive();
    __syncwarp();  // tells the compiler that the warp is whole again
  }

 private:
  ptx::Barrier full_[Slots];
  ptx::Barrier free_[Slots];
};

// A ring with its tiles, which start `Offset` bytes into the dynamic shared memory.
template <class T, int Slots, int Offset>
struct TilePipeline : Pipeline<core::greater(Slots, 1)> {
  using Tile = T;
  static constexpr int kEnd = Offset + Slots * Tile::kBytes;

  RAPT_DEVICE Tile tile(uint32_t at) const {
    extern __shared__ __align__(1024) char pipeline[];
    return {ptx::shared_address(pipeline) + Offset + this->slot(at) * Tile::kBytes};
  }
};

// What comes with each tile of K, so that consumers need no walk of their own.
struct Step {
  uint32_t bits;

  static RAPT_DEVICE Step of(int tile, Stowing due, TileNeeds needs, bool last) {
    return {uint32_t(tile) << 5 | due.recalls << 4 | due.stows << 3 | needs.edge << 2 |
            needs.mask << 1 | last};
  }
  RAPT_DEVICE int tile() const { return static_cast<int>(bits >> 5); }
  RAPT_DEVICE uint32_t extras() const { return bits & 30; }
  RAPT_DEVICE Stowing stowing() const { return {(bits & 16) != 0, (bits & 8) != 0}; }
  RAPT_DEVICE TileNeeds needs() const { return {(bits & 4) != 0, (bits & 2) != 0}; }
  RAPT_DEVICE bool last() const { return (bits & 1) != 0; }
};

struct alignas(32) TileNote {
  core::Corner corner;  // of an edge
  Step step;
};

enum class ItemKind : int32_t { attends, sees_nothing, end };

struct Item {
  core::WorkTile work;  // its key tiles end with one that the mask shows
  ItemKind kind;
};

inline constexpr int kItems = 4;

// What the loader of K has no registers for.
struct Loading {
  core::Range clear;
  uint32_t first_at;
};

struct Levels {
  alignas(16) uint32_t tops_for_keys[2][4];  // a value from each warp of a converter
  alignas(16) uint32_t tops_for_queries[2][4];
  float scales[kItems];

  // From a work's levelled dot products into exp2. It comes with the first tile of K.
  RAPT_DEVICE float& scale(uint32_t work) { return scales[work % kItems]; }
};

template <KernelTraits D>
struct Shared {
  static constexpr int kScoreBytes = D.fp8_scores() ? 1 : 2;
  static constexpr bool kWidensKeys = D.feed == Feed::widened;
  // Of a loader, that arrive for a tile. All do where converters' lanes read what they copied.
  static constexpr int kLandingLanes = D.converts() ? 32 : 1;
  // They are written before K's buffer is free, and read after it is given back.
  static constexpr int kNotes = 8;
  static_assert(D.key_stages + kWidensKeys * D.byte_stages + 2 <= kNotes);

  using Queries = TilePipeline<SharedTile<D.rows(), D.qk_dim, kScoreBytes>, D.query_stages, 0>;
  using Keys = TilePipeline<SharedTile<D.keys, D.qk_dim, kScoreBytes>, D.key_stages, Queries::kEnd>;
  using Values = TilePipeline<SharedTile<D.keys, D.v_dim>, D.value_stages, Keys::kEnd>;
  using Masks = TilePipeline<SharedTile<D.rows(), D.keys>, D.mask_stages, Values::kEnd>;
  using KeyBytes =
      TilePipeline<SharedTile<D.keys, D.qk_dim, 1>, kWidensKeys * D.byte_stages, Masks::kEnd>;
  using ValueBytes = TilePipeline<SharedTile<D.keys, D.v_dim, 1>, D.byte_stages, KeyBytes::kEnd>;

  char tiles[ValueBytes::kEnd];
  TileNote notes[kNotes];
  Queries queries;
  Keys keys;
  Values values;
  Masks masks;
  KeyBytes key_bytes;
  ValueBytes value_bytes;
  Pipeline<D.query_stages> levelled_queries;  // in the tiles of `queries` and `keys`
  Pipeline<D.key_stages> levelled_keys;
  Pipeline<kItems> item_ring;
  ptx::Barrier item_wanted;
  Item items[kItems];
  const char* row_lists[2][D.keys];  // for V and for K, where TMA cannot load a tile
  std::conditional_t<D.feed == Feed::levelled, Levels, char> levels;
  Loading loading;

  static RAPT_DEVICE bool widens_queries(const core::Problem& problem) {
    return kWidensKeys && core::is_quantized(problem.q);
  }

  RAPT_DEVICE void init(const Arguments& arguments) {
    constexpr int kConsumers = 4 * D.groups;
    constexpr int kConverters = 4;
    queries.init(kConsumers, widens_queries(arguments.job.problem) ? kConverters : 1);
    keys.init(kConsumers, kWidensKeys ? kConverters : kLandingLanes);
    values.init(kConsumers, D.converts() ? kConverters : kLandingLanes);
    if (D.mask_stages > 0) masks.init(32 * kConsumers);
    if (kWidensKeys) key_bytes.init(32 * kConverters, kLandingLanes);
    if (D.converts()) value_bytes.init(32 * kConverters, kLandingLanes);
    if (D.feed == Feed::levelled) {
      levelled_queries.init(kConsumers, kConverters);
      levelled_keys.init(kConsumers, kConverters);
    }
    item_ring.init(32 * (kConsumers + kConverters * D.converters +
                         (arguments.stages_mask || D.fp8_scores() ? 3 : 2)));
    item_wanted.init(1);
    ptx::fence_proxy_async();
  }

  // No load writes the rows past the tiling's, and a NaN left there would slow its warp's softmax.
  RAPT_DEVICE void clear_spare_queries(const core::Tiling& tiling) {
    using Tile = typename Queries::Tile;
    const uint32_t byte = tiling.rows() * Tile::kSpan + 16 * threadIdx.x;
    if (byte >= Tile::kBoxBytes) return;
#pragma unroll
    for (int box = 0; box < D.query_stages * Tile::kBoxes; ++box)
      ptx::store_shared(queries.tile(0).address + box * Tile::kBoxBytes + byte, {});
    ptx::fence_proxy_async();
  }

  // Where K or V lands from device memory.
  template <bool IsKeys>
  RAPT_DEVICE auto& landing() {
    if constexpr (IsKeys && kWidensKeys)
      return key_bytes;
    else if constexpr (IsKeys)
      return keys;
    else if constexpr (D.converts())
      return value_bytes;
    else
      return values;
  }

  RAPT_DEVICE TileNote& note(uint32_t key_at) { return notes[key_at % kNotes]; }
  RAPT_DEVICE Item& item(uint32_t at) { return items[at % kItems]; }

  RAPT_DEVICE ItemKind await_item(uint32_t at) {
    item_ring.await_full(at);
    return static_cast<ItemKind>(warp_uniform(static_cast<int>(item(at).kind)));
  }

  RAPT_DEVICE void release_item(uint32_t at) {
    item_ring.release_by_lane(at);
    __syncwarp();
  }

  template <class Serve>
  RAPT_DEVICE void for_each_item(Serve serve) {
    for (uint32_t at = 0;; ++at) {
      const ItemKind kind = await_item(at);
      if (kind == ItemKind::end) return;
      serve(item(at).work, kind == ItemKind::attends);
      release_item(at);
    }
  }
};

}  // namespace rapt::cuda::sm90
