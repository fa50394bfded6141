// What the Hopper prefill's producer and consumers share. See docs/kernels/sm90_prefill.md.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/key_walk.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace rapt::cuda::sm90 {

struct Arguments {
  CUtensorMap q, k, v, mask;
  Job job;
  int32_t box_keys = 0;      // keys in one box of k and v; 0 where pages are too small for TMA
  bool stages_mask = false;  // whether TMA brings the mask's mixed tiles to shared memory
};

struct Design {
  int qk_dim;
  int v_dim;
  int keys;
  int groups;  // consumer warpgroups, of 64 rows each
  int stages;
  int query_stages;
  bool queries_in_registers;
  bool chain;  // whether a work's first matmul runs with the last one of the work before
  int mask_stages = 0;

  RAPT_SHARED constexpr int rows() const { return 64 * groups; }
  RAPT_SHARED constexpr int threads() const { return 128 * (groups + 1); }
  RAPT_SHARED constexpr int producer_registers() const { return groups == 2 ? 40 : 32; }
  RAPT_SHARED constexpr int consumer_registers() const {
    const int each_at_launch = 65536 / threads() / 8 * 8;
    return (each_at_launch * (groups + 1) - producer_registers()) / groups / 8 * 8;
  }
};

// A place in a ring of buffers that counts two laps, for the barriers' parity.
template <int Slots>
class Position {
 public:
  RAPT_DEVICE uint32_t slot() const { return count_ % Slots; }
  RAPT_DEVICE uint32_t lap() const { return count_ / Slots % 2; }
  RAPT_DEVICE uint32_t slot_of_two_laps() const { return count_ % (2 * Slots); }
  RAPT_DEVICE Position next() const {
    Position after;
    after.count_ = (Slots & (Slots - 1)) != 0 && count_ == 2 * Slots - 1 ? 0 : count_ + 1;
    return after;
  }

 private:
  uint32_t count_ = 0;
};

template <int Slots>
class Ring {
 public:
  using At = Position<Slots>;

  RAPT_DEVICE void init(int reading_warps) {
    for (int slot = 0; slot < Slots; ++slot) {
      full_[slot].init(1);
      free_[slot].init(reading_warps);
    }
  }

  RAPT_DEVICE ptx::Barrier& full(At at) { return full_[at.slot()]; }
  RAPT_DEVICE void await_full(At at) { full(at).wait(at.lap()); }
  RAPT_DEVICE void await_free(At at) { free_[at.slot()].wait(at.lap() ^ 1); }
  RAPT_DEVICE void release(At at) {
    if (lane_id() == 0) free_[at.slot()].arrive();
  }

 private:
  ptx::Barrier full_[Slots];
  ptx::Barrier free_[Slots];
};

// What comes with each tile of K, so that consumers need no walk of their own.
struct Step {
  uint32_t bits;

  static RAPT_DEVICE Step of(int tile, TileNeeds needs, bool last) {
    return {uint32_t(tile) << 3 | needs.edge << 2 | needs.mask << 1 | last};
  }
  RAPT_DEVICE int tile() const { return static_cast<int>(bits >> 3); }
  RAPT_DEVICE TileNeeds needs() const { return {(bits & 4) != 0, (bits & 2) != 0}; }
  RAPT_DEVICE bool last() const { return (bits & 1) != 0; }
};

enum class ItemKind : int32_t { attends, sees_nothing, end };

struct Item {
  core::Work work;  // its key tiles end with one that the mask shows
  ItemKind kind;
};

template <Design D>
struct Shared {
  using QueryTile = SharedTile<64 * D.groups, D.qk_dim>;
  using KeyTile = SharedTile<D.keys, D.qk_dim>;
  using ValueTile = SharedTile<D.keys, D.v_dim>;
  using MaskTile = SharedTile<64 * D.groups, D.keys>;
  static constexpr int kItems = 4;
  static constexpr int kMaskSlots = core::greater(D.mask_stages, 1);

  char query_tiles[D.query_stages][QueryTile::kBytes];
  char key_tiles[D.stages][KeyTile::kBytes];
  char value_tiles[D.stages][ValueTile::kBytes];
  char mask_tiles[kMaskSlots][D.mask_stages > 0 ? MaskTile::kBytes : 16];
  Ring<kMaskSlots> masks;
  Ring<D.query_stages> queries;
  Ring<D.stages> keys;
  Ring<D.stages> values;
  Ring<kItems> item_ring;
  ptx::Barrier item_wanted;
  Item items[kItems];
  const char* row_lists[2][D.keys];  // for V and for K, where TMA cannot load a tile
  Step steps[D.stages];
  alignas(16) core::Corner corners[2 * D.stages];  // read after K's buffer is given back

  RAPT_DEVICE void init(int loaders) {
    masks.init(4 * D.groups);
    queries.init(4 * D.groups);
    keys.init(4 * D.groups);
    values.init(4 * D.groups);
    item_ring.init(4 * D.groups + loaders);
    item_wanted.init(1);
    ptx::publish_barriers();
  }

  RAPT_DEVICE const Item& await_item(Position<kItems> at) {
    item_ring.await_full(at);
    return items[at.slot()];
  }

  RAPT_DEVICE void release_item(Position<kItems> at) {
    __syncwarp();
    item_ring.release(at);
    __syncwarp();
  }
};

}  // namespace rapt::cuda::sm90
