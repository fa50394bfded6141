// The SM100 prefill's tiles and warps, its use of tensor memory, and its argument.
#pragma once

#include <cuda.h>

#include "cuda/job.hpp"
#include "cuda/ptx/tcgen05_descriptors.hpp"

namespace rapt::cuda::sm100 {

// A work tile has two halves of up to kRows rows. One's matmuls run during the other's softmax.
inline constexpr int kHalves = 2;
inline constexpr int kRows = ptx::tcgen05::kLanes;
inline constexpr int kKeys = 128;
inline constexpr int kMostQkDim = 192;
inline constexpr int kMostVDim = 128;

// The softmax hands P over in two parts, so that PV can start before all of it is there.
inline constexpr int kEarlyKeys = 96;

// Four warps for each half's softmax come first.
inline constexpr int kFirstEpilogueWarp = 8;
inline constexpr int kMatmulWarp = 12;
inline constexpr int kKeyWarp = 13;
inline constexpr int kValueWarp = 14;
inline constexpr int kThreads = 512;
inline constexpr int kSoftmaxRegisters = 192;
inline constexpr int kOtherRegisters = 64;

// Columns of tensor memory. P replaces the first of its half's scores.
RAPT_SHARED constexpr uint32_t scores_column(int half) { return kKeys * half; }
RAPT_SHARED constexpr uint32_t o_column(int half) { return kKeys * kHalves + kMostVDim * half; }
static_assert(o_column(kHalves) == ptx::tcgen05::kColumns);

// That leaves none for block scales. They borrow the other half's scores, past its P.
enum class ScalesOf : uint32_t { q = 64, k = 72, p = 80, v = 84 };
RAPT_SHARED constexpr uint32_t scales_column(int half, ScalesOf operand) {
  return scores_column(1 - half) + static_cast<uint32_t>(operand);
}

inline constexpr int kMostStages = 4;

// There are two variants, for elements of 1 and of 2 bytes. Types and head sizes only change
// descriptors and counts. A tile in shared memory is a row of boxes, as TMA loads them.
template <int ElementBytes>
struct Config {
  static constexpr int kElementBytes = ElementBytes;
  static constexpr bool kScaled = ElementBytes == 1;
  static constexpr int kQkSpan = kScaled ? 64 : 128;  // the bytes of a box's row
  static constexpr int kVSpan = 128;
  static constexpr int kQkBoxBytes = kKeys * kQkSpan;
  static constexpr int kVBoxBytes = kKeys * kVSpan;
  static constexpr int kTileMemory = (kScaled ? 208 : 224) * 1024;
  static_assert(kRows == kKeys, "Q and K have boxes of one size");
};

// Where the stages of one input lie among the tiles.
struct Stages {
  int32_t offset = 0;
  int32_t count = 0;
  int32_t boxes = 0;  // in each
};

struct Arguments {
  CUtensorMap q{}, k{}, v{};
  Job job;
  Stages queries{}, keys{}, values{};  // Q has a stage for each half
  int32_t half_tokens = 0;
  int32_t box_keys = 0;  // keys in one copy of k or v
  int32_t qk_steps = 0;
  uint32_t qk_instruction = 0;
  uint32_t pv_instruction = 0;
  bool paired_scales = false;  // whether those of q and k can be read two at a time

  RAPT_SHARED int32_t half_rows() const { return half_tokens * job.tiling.heads; }
};

}  // namespace rapt::cuda::sm100
