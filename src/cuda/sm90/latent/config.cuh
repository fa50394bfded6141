// What the latent kernel is compiled for, and its arguments. See docs/kernels/sm90_latent.md.
#pragma once

#include "cuda/collective/latent_boxes.hpp"
#include "cuda/collective/shared_tile.cuh"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/scheduler/stream_k.hpp"

namespace rapt::cuda::sm90::latent {

// Q, K and V pass through shared memory in boxes of 64 rows by 64 columns.
using Box = SharedTile<kBoxSize, kBoxSize>;

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kThreads = 3 * kWarpgroupThreads;
inline constexpr int kLoaderWarps = 3;
inline constexpr int kConsumerWarps = 8;

// Whether an input has float scales. E8M0 ones are powers of 2, which the loaders apply exactly.
RAPT_SHARED bool has_float_scales(const core::Operand& operand) {
  return core::is_quantized(operand) && operand.scales.element != core::Element::e8m0;
}

// An output tile's two ends take about as long as two key tiles.
using Cursor = StreamKCursor<2>;

// A cluster's two entries in the fix-up list. One of zeros is empty.
inline constexpr int kFixupWords = 2 * sizeof(WorkRange) / 4;

// Head sizes are counted in boxes, and smaller ones are padded with zeros.
//
// An 8-bit value times a float scale does not fit 16 bits, and rounding it would spoil large
// scores. With ScaleBoxes above 0 the boxes hold such values unscaled, and the consumers apply a
// key's scale to its dot products and to its P. That many boxes of V share a scale.
template <core::Element E, bool HasModifiers, int QkBoxes, int VBoxes, int ScaleBoxes = 0>
struct Config {
  static constexpr core::Element kElement = E;
  static constexpr bool kHasModifiers = HasModifiers;
  static constexpr int kQkBoxes = QkBoxes;
  static constexpr int kVBoxes = VBoxes;
  static constexpr int kScaleBoxes = ScaleBoxes;
  static constexpr bool kScales = ScaleBoxes > 0;
  // The value warpgroup has registers for six boxes of O. The score warpgroup holds the rest, and
  // as much of Q as then fits: a wgmma that reads both operands from shared memory saturates it.
  static constexpr int kValueGroupBoxes = core::lesser(VBoxes, 6);
  static constexpr int kScoreGroupBoxes = VBoxes - kValueGroupBoxes;
  // The value warpgroup takes 240 of the 504 registers, and the score warpgroup what these leave.
  static constexpr int kProducerRegisters =
      HasModifiers && !kScales && kScoreGroupBoxes > 0 ? 48 : 56;
  static constexpr int kRegisterQBoxes =
      core::lesser(QkBoxes, (kScales        ? 5
                             : HasModifiers ? 7
                                            : 8) -
                                2 * core::greater(kScoreGroupBoxes, 1));
  static constexpr int kSharedQBoxes = QkBoxes - kRegisterQBoxes;
  // 28 boxes fit a CTA, of which one holds P, and one the scales.
  static constexpr int kStages = 27 - kSharedQBoxes - kScales;
  // The boxes whose PV waits for the next softmax, beside which two more key tiles must fit.
  static constexpr int kDeferredBoxes =
      kScales ? 0 : core::clamp(kStages - 2 * QkBoxes, 1, core::lesser(kValueGroupBoxes, 4));
};

struct Arguments {
  CUtensorMap maps[2];  // for the key boxes, and for the value boxes
  Job job;
  BoxLayout layout;
  int32_t box_keys = 0;      // keys in one TMA copy; 0 where TMA cannot load them
  int32_t cluster_bits = 0;  // 2^this CTAs share a work tile's keys, and have 64 of its rows each
  bool defers = false;       // whether the pipeline has room for the deferred boxes
  bool reads_once = false;   // whether the keys may leave the L2 first
  bool is_usual_cache = false;      // one that gather_latent or gather_records loads
  bool scales_queries = false;      // q or qv has float scales
  CtaGroups groups;                 // of clusters, for stream-K; with none they follow job.schedule
  WorkRange* fixup_list = nullptr;  // two entries for each cluster, unless nothing can be split

  RAPT_DEVICE bool schedules_itself() const { return groups.count > 0; }
  RAPT_DEVICE uint32_t cluster() const { return blockIdx.x >> cluster_bits; }
  RAPT_DEVICE int rank() const { return static_cast<int>(blockIdx.x) & cluster_bits; }
  RAPT_DEVICE int first_row() const { return rank() * kBoxSize; }
};

}  // namespace rapt::cuda::sm90::latent
