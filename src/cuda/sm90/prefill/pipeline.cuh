// A producer-consumer pipeline on mbarriers.
#pragma once

#include "core/portable.hpp"
#include "cuda/ptx/barrier.cuh"

namespace rapt::cuda::sm90 {

// Each stage has a full and an empty barrier. `at` counts the tiles that have gone through the
// pipeline, which gives both the stage and the barriers' phase.
template <int Stages>
class Pipeline {
 public:
  static_assert((Stages & (Stages - 1)) == 0, "the count may wrap");
  static RAPT_DEVICE uint32_t stage(uint32_t at) { return at % Stages; }

  RAPT_DEVICE void init(int releases, int arrivals = 1) {
    for (int stage = 0; stage < Stages; ++stage) {
      full_[stage].init(arrivals);
      empty_[stage].init(releases);
    }
  }

  RAPT_DEVICE ptx::Barrier& full(uint32_t at) { return full_[stage(at)]; }
  RAPT_DEVICE ptx::Barrier& empty(uint32_t at) { return empty_[stage(at)]; }
  RAPT_DEVICE void consumer_wait(uint32_t at) { full(at).wait(at / Stages % 2); }
  RAPT_DEVICE void producer_acquire(uint32_t at) { empty_[stage(at)].wait(at / Stages % 2 ^ 1); }
  RAPT_DEVICE bool was_released(uint32_t at) {
    return at >= Stages && empty(at).has_completed(at / Stages % 2 ^ 1);
  }
  RAPT_DEVICE void consumer_release(uint32_t at) {
    if (lane_id() == 0) empty_[stage(at)].arrive();
  }

  // Where each lane has read the stage for itself. racecheck does not let one lane speak for the
  // others.
  RAPT_DEVICE void consumer_release_by_lane(uint32_t at) { empty_[stage(at)].arrive(); }

  // Hands the warp's own stores to the matmuls. A TMA load completes on full() instead.
  RAPT_DEVICE void producer_commit(uint32_t at) {
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0) full(at).arrive();
    hint::reconverge();
  }

 private:
  ptx::Barrier full_[Stages];
  ptx::Barrier empty_[Stages];
};

// A pipeline with its tiles, which start `Offset` bytes into the dynamic shared memory.
template <class T, int Stages, int Offset>
struct TilePipeline : Pipeline<core::greater(Stages, 1)> {
  using Tile = T;
  static constexpr int kEnd = Offset + Stages * Tile::kBytes;

  RAPT_DEVICE Tile tile(uint32_t at) const {
    extern __shared__ __align__(1024) char dynamic_memory[];
    return {ptx::shared_address(dynamic_memory) + Offset + this->stage(at) * Tile::kBytes};
  }
};

}  // namespace rapt::cuda::sm90
