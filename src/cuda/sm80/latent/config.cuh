// The sizes and arguments of the mma.sync latent kernel. See docs/kernels/sm80_latent.md.
#pragma once

#include "cuda/collective/latent_boxes.hpp"
#include "cuda/collective/shared_tile.cuh"

namespace rapt::cuda::sm80::latent {

// Four warps share 16 rows, and each has 16 columns of every box.
inline constexpr int kColumnWarps = 4;
inline constexpr int kRows = 32;
inline constexpr int kThreads = 32 * kColumnWarps * kRows / 16;

// A key tile passes through shared memory in slices.
inline constexpr int kKeys = 64;
inline constexpr int kSliceKeys = 16;
inline constexpr int kSlices = kKeys / kSliceKeys;
using Box = SharedTile<kSliceKeys, kBoxSize>;

// Four stages where a slice has few boxes, or else two. All fits in 99 KB, which is what sm_86,
// sm_89 and sm_120 give a CTA.
inline constexpr int kPipelineBoxes = 40;

struct SharedStorage {
  union {
    char boxes[kPipelineBoxes][Box::kBytes];
    float o_accum[kRows][kMostBoxes * kBoxSize + 8];  // for the epilogue
  };
  float4 dots[kThreads / 32][2][32];  // each warp's sums over its own columns
  core::SoftmaxState<float> states[kRows];
};

struct Arguments {
  Job job;
  BoxLayout layout;
  int32_t qk_boxes;
  int32_t v_boxes;

  RAPT_DEVICE int slice_boxes() const { return layout.key_boxes + v_boxes; }
  RAPT_DEVICE int stages() const { return 4 * slice_boxes() <= kPipelineBoxes ? 4 : 2; }
};

}  // namespace rapt::cuda::sm80::latent
