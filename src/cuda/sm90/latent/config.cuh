// What the latent kernel is compiled for, and its shared memory. See docs/kernels/sm90_latent.md.
#pragma once

#include "cuda/collective/shared_tile.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/tensor_map.hpp"

namespace rapt::cuda::sm90::latent {

// Q, K and V pass through shared memory in boxes of 64 rows by 64 columns.
inline constexpr int kBoxSize = 64;
using Box = SharedTile<kBoxSize, kBoxSize>;

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kThreads = 3 * kWarpgroupThreads;
inline constexpr int kLoaderWarps = 3;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kProducerRegisters = 40;

// Head sizes are counted in boxes, and smaller ones are padded with zeros.
template <core::Element E, bool HasModifiers, int QkBoxes, int VBoxes>
struct Config {
  static constexpr core::Element kElement = E;
  static constexpr bool kHasModifiers = HasModifiers;
  static constexpr int kQkBoxes = QkBoxes;
  static constexpr int kVBoxes = VBoxes;
  // The value warpgroup has registers for six boxes of O. The score warpgroup holds the rest, and
  // as much of Q as then fits: a wgmma that reads both operands from shared memory saturates it.
  static constexpr int kValueGroupBoxes = core::lesser(VBoxes, 6);
  static constexpr int kScoreGroupBoxes = VBoxes - kValueGroupBoxes;
  static constexpr int kRegisterQBoxes =
      core::lesser(QkBoxes, (HasModifiers ? 7 : 8) - 2 * core::greater(kScoreGroupBoxes, 1));
  static constexpr int kSharedQBoxes = QkBoxes - kRegisterQBoxes;
  // 28 boxes fit a CTA, and one of them holds P.
  static constexpr int kStages = 27 - kSharedQBoxes;
};

struct Arguments {
  CUtensorMap k{}, v{};
  Job job;
  int32_t box_keys = 0;      // keys in one TMA copy; 0 where pages are too small for TMA
  int32_t cluster_bits = 0;  // 2^this CTAs share a work tile's keys, and have 64 of its rows each
  bool v_inside_k = false;   // V is K's first columns, and is not loaded again

  RAPT_DEVICE int rank() const { return static_cast<int>(blockIdx.x) & cluster_bits; }
  RAPT_DEVICE int first_row() const { return rank() * kBoxSize; }

  RAPT_DEVICE bool fits_tma(const core::Sequence& sequence, int tile) const {
    return box_keys > 0 && is_whole_tile<kBoxSize>(job.problem.keys, sequence, tile);
  }

  // A key tile is K's boxes and then, unless they lie inside those, V's.
  template <class C>
  RAPT_DEVICE int first_value_box() const {
    return v_inside_k ? 0 : C::kQkBoxes;
  }
  template <class C>
  RAPT_DEVICE int tile_boxes() const {
    return C::kQkBoxes + (v_inside_k ? 0 : C::kVBoxes);
  }
};

// A place in the pipeline of boxes.
template <int Stages>
struct Position {
  uint32_t stage = 0;
  uint32_t phase = 0;

  // For at most Stages boxes.
  RAPT_DEVICE Position operator+(uint32_t boxes) const {
    const uint32_t next = stage + boxes;
    return next < Stages ? Position{next, phase} : Position{next - Stages, phase ^ 1};
  }
};

// What the score warpgroup hands to the value warpgroup for each key tile, beside P.
struct Handoff {
  float4 softmax[kWarpgroupThreads];  // each thread's two row maxima, and its parts of their sums
  uint32_t last;
  ptx::Barrier full, empty;
};

template <class C>
struct SharedStorage {
  using Position = latent::Position<C::kStages>;
  static constexpr int kWorkSlots = 2;

  char stages[C::kStages][Box::kBytes];
  // P lies as its fragments do in registers, since both warpgroups have the same ones. Q follows.
  uint4 p_and_q[1 + C::kSharedQBoxes][4][kWarpgroupThreads];
  Handoff handoff;
  ptx::Barrier full[C::kStages], empty[C::kStages];
  ptx::Barrier q_full, q_empty;
  ptx::Barrier work_full[kWorkSlots], work_empty[kWorkSlots];
  core::WorkTile works[kWorkSlots];  // one with no splits is the end

  RAPT_DEVICE void init(const Arguments& arguments) {
    if (threadIdx.x < C::kStages) {
      full[threadIdx.x].init(32);
      empty[threadIdx.x].init(4 << arguments.cluster_bits);  // one warpgroup in each CTA
    } else if (threadIdx.x == 32) {
      q_full.init(32);
      handoff.full.init(kWarpgroupThreads);
      handoff.empty.init(kWarpgroupThreads);
      q_empty.init(4);
      for (int slot = 0; slot < kWorkSlots; ++slot) {
        work_full[slot].init(1);
        work_empty[slot].init(32 * (kLoaderWarps + kConsumerWarps));
      }
    }
    ptx::fence_barrier_init();
  }

  RAPT_DEVICE Box box(Position at) const {
    return {ptx::shared_address(stages) + at.stage * Box::kBytes};
  }
  RAPT_DEVICE Box q_box(int index) const {
    return {ptx::shared_address(p_and_q[1]) + index * Box::kBytes};
  }

  // These two are called by whole warps, and each lane takes one box.
  RAPT_DEVICE void wait_for_boxes(Position first, int count) {
    const Position own = first + min(lane_id(), count - 1);
    full[own.stage].wait(own.phase);
    __syncwarp();
  }

  // A box is refilled in all the cluster's CTAs at once, so each must hear from all.
  RAPT_DEVICE void release_boxes(const Arguments& arguments, Position first, int count) {
    const int box = lane_id();
    ptx::Barrier& barrier = empty[(first + min(box, count)).stage];
    barrier.arrive_if(box < count);
    barrier.arrive_in_cta(arguments.rank() ^ 1, box < count && arguments.cluster_bits > 0);
  }

  template <class Serve>
  RAPT_DEVICE void for_each_work_tile(Serve serve) {
    for (uint32_t count = 0;; ++count) {
      const uint32_t slot = count % kWorkSlots;
      work_full[slot].wait(count / kWorkSlots % 2);
      if (warp_uniform(works[slot].splits) == 0) return;
      serve(works[slot]);
      work_empty[slot].arrive();
      __syncwarp();
    }
  }
};

}  // namespace rapt::cuda::sm90::latent
