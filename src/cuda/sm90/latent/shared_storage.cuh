// What the latent kernel's warps share: the pipeline of boxes, and the queues that steer it.
#pragma once

#include "cuda/collective/key_walk.cuh"
#include "cuda/sm90/latent/config.cuh"
#include "cuda/sm90/prefill/pipeline.cuh"

namespace rapt::cuda::sm90::latent {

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

// From the scheduler to the loaders: what the next boxes hold.
struct Load {
  enum class Kind : int16_t { register_queries, shared_queries, keys, keys_by_tma, end };

  struct alignas(8) Header {
    Kind kind;
    int16_t work;  // its slot
    int32_t key_tile;
  } header;
  int32_t keys[kBoxSize];  // those of a scattered tile
};

// From the scheduler to the score warpgroup: a key tile, or the end of the work tile.
struct alignas(16) Step {
  enum Flag : uint32_t { kEnds = 1, kEdge = 2, kMask = 4, kGathered = 8, kGaps = 16 };

  uint32_t flags;
  uint32_t first_key;  // for a scattered tile, its position in the list
  uint64_t named;      // the columns of a scattered tile that hold a key
};

// From the score warpgroup to the value warpgroup, beside P.
struct Handoff {
  enum class Kind : int32_t { more, last, no_keys };

  // For each quad's two rows. The sums come with the last tile.
  float2 row_maxima[kWarpgroupThreads / 4];
  float2 row_sums[kWarpgroupThreads / 4];
  Kind kind;
};

// Named barriers.
enum : int { kHandoffFull = 1, kHandoffTaken, kQkIssued, kScoreGroupAlone, kLoadersAlone };

// Items that one warp writes and others read. `at` counts them.
template <class Item, int Slots>
struct Queue : Pipeline<Slots> {
  Item items[Slots];

  RAPT_DEVICE Item& operator[](uint32_t at) { return items[at % Slots]; }
};

// The first CTA of a cluster draws each work tile, and sends its index to the second.
using DrawnTiles = Queue<uint32_t, 1>;

struct Nothing {};

template <class C>
struct SharedStorage {
  using Position = latent::Position<C::kStages>;
  static constexpr int kBoxes = C::kStages + C::kSharedQBoxes;

  // The pipeline's stages, and then the boxes of Q that are not in registers.
  char boxes[kBoxes][Box::kBytes];
  uint4 p[4][kWarpgroupThreads];  // as its fragments lie in both warpgroups' registers
  // For each stage, its keys' scales. A float4 has those of a lane's four columns in 16.
  [[no_unique_address]] std::conditional_t<C::kScales, float4[C::kStages][kBoxSize / 4], Nothing>
      scales;
  Queue<Step, 8> steps;
  Queue<Load, 2> loads;
  Queue<WorkRange, 2> works;  // one with no splits is the end
  ptx::Barrier full[kBoxes], empty[kBoxes];

  RAPT_DEVICE void init(const Arguments& arguments) {
    if (threadIdx.x < kBoxes) {
      full[threadIdx.x].init(32 * kLoaderWarps);
      empty[threadIdx.x].init(4 << arguments.cluster_bits);  // one warpgroup in each CTA
    } else if (threadIdx.x == 32) {
      steps.init(4);
      loads.init(32 * kLoaderWarps, 32);
      works.init(32 * kConsumerWarps);
      in_shared_memory<DrawnTiles>().init(1);
    }
    ptx::fence_barrier_init();
  }

  RAPT_DEVICE Box box(uint32_t index) const {
    return {ptx::shared_address(boxes) + index * Box::kBytes};
  }

  RAPT_DEVICE float& scale_of_key(uint32_t stage, int key) {
    return (&scales[stage][key / 16 * 4 + key % 8 / 2].x)[key % 16 / 8 * 2 + key % 2];
  }
  RAPT_DEVICE float4 scales_of_lane(uint32_t stage, int step) const {
    return scales[stage][4 * step + hint::no_hoist_thread() % 4];
  }

  // These are called by whole warps, and each lane takes one box.
  RAPT_DEVICE void wait_for_boxes(Position first, int count) {
    const Position own = first + min(lane_id(), count - 1);
    full[own.stage].wait(own.phase);
    __syncwarp();
  }

  RAPT_DEVICE void wait_for_shared_queries(uint32_t phase) {
    full[C::kStages + min(hint::no_hoist_thread() % 32, C::kSharedQBoxes - 1)].wait(phase);
    __syncwarp();
  }

  RAPT_DEVICE void release_boxes(const Arguments& arguments, Position first, int count) {
    const int lane = C::kHasModifiers ? hint::no_hoist_thread() % 32 : lane_id();
    release(arguments, (first + min(lane, count)).stage, lane < count);
  }

  RAPT_DEVICE void release_shared_queries(const Arguments& arguments) {
    const int lane = hint::no_hoist_thread() % 32;
    release(arguments, C::kStages + lane, lane < C::kSharedQBoxes);
  }

  template <class Serve>
  RAPT_DEVICE void for_each_work_tile(Serve serve) {
    for (uint32_t at = 0;; ++at) {
      works.consumer_wait(at);
      if (warp_uniform(works[at].work.splits) == 0) return;
      serve(works[at].work);
      works.consumer_release_by_lane(at);
      __syncwarp();
    }
  }

 private:
  // A box is refilled in all the cluster's CTAs at once, so each must hear from all.
  RAPT_DEVICE void release(const Arguments& arguments, uint32_t index, bool wanted) {
    empty[index].arrive_if(wanted);
    empty[index].arrive_in_cta(arguments.rank() ^ arguments.cluster_bits,
                               wanted && arguments.cluster_bits > 0);
  }
};

}  // namespace rapt::cuda::sm90::latent
