// The SM100 prefill's shared memory: its tiles, and the barriers between its warps.
#pragma once

#include "cuda/sm100/prefill/config.hpp"
#include "cuda/sm100/prefill/instructions.cuh"

namespace rapt::cuda::sm100 {

// A warp's place in a pipeline, whose number of stages follows from the head sizes.
struct Cursor {
  uint32_t stage = 0;
  uint32_t parity = 0;

  RAPT_DEVICE void advance(uint32_t stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

template <int Stages>
struct Pipeline {
  chip::Barrier full[Stages];
  chip::Barrier empty[Stages];

  RAPT_DEVICE void init(int arrivals, int releases) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(arrivals);
      empty[stage].init(releases);
    }
  }

  // A whole warp calls this. No lane fills the stage while another could still miss the phase.
  RAPT_DEVICE void acquire(Cursor at) {
    empty[at.stage].wait(at.parity ^ 1);
    __syncwarp();
  }
  RAPT_DEVICE void wait(Cursor at) { full[at.stage].wait(at.parity); }
};

// A bit for each half, such as the parity of a barrier's next phase.
class HalfBits {
 public:
  RAPT_DEVICE uint32_t operator[](int half) const { return bits_ >> half & 1; }
  RAPT_DEVICE void flip(int half) { bits_ ^= 1U << half; }

 private:
  uint32_t bits_ = 0;
};

struct WorkSlot {
  core::WorkTile work;
  int32_t halves;  // how many have a row that may see a key
  bool ends;       // no work is left, and `work` means nothing
};

// What passes between the matmul warp, one half's softmax and the epilogue.
struct Handover {
  chip::Barrier scores_full;
  chip::Barrier scores_read;  // and so free to hold the other half's block scales
  chip::Barrier early_p_full;
  chip::Barrier p_full;
  chip::Barrier o_full;  // the last PV has ended, and the softmax has written `states`
  chip::Barrier o_read;
  core::SoftmaxState<float> states[kRows];

  RAPT_DEVICE void init() {
    scores_full.init(1);
    scores_read.init(kRows);
    early_p_full.init(kRows);
    p_full.init(kRows);
    o_full.init(1 + kRows);
    o_read.init(kRows);
  }
};

struct alignas(16) ScaleTile {
  uint32_t words[tcgen05::kScaleTileBytes / 4];
};

inline constexpr int kQkScaleTiles =
    core::ceil_div(kMostQkDim / tcgen05::kStepBytes, tcgen05::kScaleTileSteps);

// Each goes with a stage of its operand.
struct BlockScales {
  ScaleTile q[kHalves][kQkScaleTiles];
  ScaleTile k[kMostStages][kQkScaleTiles];
  ScaleTile p[kHalves];
  ScaleTile v[kMostStages];
};

struct NoScales {};

inline constexpr int kWorkSlots = 4;

template <class Config>
struct SharedStorage {
  char tiles[Config::kTileMemory];
  std::conditional_t<Config::kScaled, BlockScales, NoScales> scales;
  Handover handovers[kHalves];
  Pipeline<kHalves> queries;
  Pipeline<kMostStages> keys;
  Pipeline<kMostStages> values;
  chip::Barrier edge_values_landed;
  Pipeline<kWorkSlots> work_pipeline;
  WorkSlot work_slots[kWorkSlots];
  uint32_t tensor_memory;

  RAPT_DEVICE void init() {
    constexpr int kArrivals = Config::kScaled ? 1 + 32 : 1;  // TMA's, and each lane's for scales
    for (Handover& handover : handovers) handover.init();
    queries.init(kArrivals, 1);
    keys.init(kArrivals, 1);
    values.init(kArrivals, 1);
    edge_values_landed.init(1);
    work_pipeline.init(1, kThreads - 32);
    chip::fence_barrier_init();
  }

  RAPT_DEVICE uint32_t tile(const Stages& stages, uint32_t stage, int box_bytes) const {
    return ptx::shared_address(tiles) + stages.offset + stage * stages.boxes * box_bytes;
  }

  // The address of this warp's quarter of the lanes, which is all that it can reach.
  RAPT_DEVICE uint32_t own_lanes() const {
    return warp_uniform(tensor_memory + tcgen05::tensor_address(threadIdx.x % kRows / 32 * 32, 0));
  }

  // For all warps but the one that schedules. body(slot) also sees the slot that ends the work.
  template <class Body>
  RAPT_DEVICE void for_each_work_slot(Body body) {
    for (Cursor at;; at.advance(kWorkSlots)) {
      work_pipeline.wait(at);
      const WorkSlot& slot = work_slots[at.stage];
      body(slot);
      if (warp_uniform(slot.ends)) return;
      work_pipeline.empty[at.stage].arrive();
    }
  }
};

// Row `index` of one half.
RAPT_DEVICE Row find_half_row(const Arguments& arguments, const core::WorkTile& work, int half,
                              int index) {
  Row row = find_row(arguments.job, work, half * arguments.half_rows() + index);
  row.exists &= index < arguments.half_rows();
  return row;
}

// Whether a row exists and is no padding. The Q of any other may hold anything.
RAPT_DEVICE bool is_live(const core::WorkTile& work, Row row) {
  return row.exists && row.query < work.sequence.queries;
}

}  // namespace rapt::cuda::sm100
