// A warp's own cp.async pipeline of 8-bit keys, values and their scales. A stage holds one step.
#pragma once

#include "cuda/sm80/decode/key_finder.cuh"

namespace rapt::cuda::decode {

// A product that keeps subnormals, which the least block scale is.
RAPT_DEVICE float exact_product(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// A stage has the step's 16 rows of K, and then those of V. Lane i finds row i, which lies under
// 2^32 chunks of 16 bytes past its head's first. With BlockScaled a row has E8M0 scales for its
// blocks, or else one in float32, which lie under 2^32 bytes past the first.
template <int Dim, bool BlockScaled, int Stages>
class BytePipeline {
 public:
  using Tile = SharedTile<16, Dim, 1>;

 private:
  static constexpr int kBlocks = Dim / core::kScaleBlock;
  static constexpr int kScalesAt = 2 * Tile::kBytes;
  // For the aligned words of a row's scales. The widest share their offset's register with the
  // factors.
  static constexpr int kScaleSlot = kBlocks > 4 ? 4 * kBlocks : 8;
  static constexpr int kStageBytes = kScalesAt + (BlockScaled ? 32 * kScaleSlot : 0);
  static constexpr int kFactorSlot = BlockScaled ? 4 * core::greater(kBlocks, 4) : 0;

 public:
  static constexpr int kBytes = Stages * kStageBytes + 32 * kFactorSlot;

  RAPT_DEVICE BytePipeline(const core::Problem& problem, const core::WorkTile& work,
                           const KeyFinder& finder, uint32_t memory)
      : problem_(problem),
        memory_(hint::no_hoist(memory)),
        chunks_{finder.first_row<1>(problem.k, work) + 16 * Tile::copied_chunk(),
                finder.first_row<1>(problem.v, work) + 16 * Tile::copied_chunk()},
        rows_(problem.k, problem.v, [](int64_t bytes) { return bytes >> 4; }) {
    if constexpr (BlockScaled) {
      const core::View &k = problem.k.scales, &v = problem.v.scales;
      const int bytes = has_row_scales() ? 4 : 1;
      const auto* data = static_cast<const char*>(own(k.data, v.data));
      const char* first = own(finder.first_row<1>(k, work), finder.first_row<1>(v, work));
      first_scales_ = data + (first - data) * bytes;
      scales_ = {k, v, [bytes](int64_t elements) { return elements * bytes; }};
      scale_bytes_ = has_row_scales() ? 4 : (own(problem.qk_dim, problem.v_dim) + 31) >> 5;
    }
  }

  RAPT_DEVICE bool has_row_scales() const {
    return BlockScaled && problem_.k.scaling == core::Scaling::fp8_blocks;
  }

  // Starts to fill the free stage. The whole warp calls this.
  RAPT_DEVICE void load(FoundKey key) {
    const uint32_t first_chunk = keys().chunk(Tile::copied_row(), Tile::copied_chunk());
#pragma unroll
    for (int row = 0; row < 32; row += 32 * 16 / Tile::kSpan) {
      const int side = row / 16;
      const int columns =
          (side == 0 ? problem_.qk_dim : problem_.v_dim) - 16 * Tile::copied_chunk();
      const uint32_t chunks =
          __shfl_sync(kWholeWarp, rows_.offset_of(key), row + Tile::copied_row());
      const char* from = hint::mad_wide(chunks_[side], chunks, 16);
      const uint32_t to = Tile::below(first_chunk, row % 16) + side * Tile::kBytes;
#pragma unroll
      for (int box = 0; box < Tile::kBoxes; ++box)
        ptx::stream_async(to + box * Tile::kBoxBytes, from + box * Tile::kSpan,
                          box * Tile::kSpan < columns);
    }
    if constexpr (BlockScaled) {
      const auto scales = reinterpret_cast<uintptr_t>(first_scales_ + scales_.offset_of(key));
      const auto* words = reinterpret_cast<const char*>(scales / 4 * 4);
      const int early = scales % 4;
      ptx::copy_part_async<4>(scale_slot(), words, min(early + scale_bytes_, 4));
      // Blocks past the row's end get zeros.
#pragma unroll
      for (int at = 4; at < 3 + kBlocks; at += 4) {
        const int bytes = core::clamp(early + scale_bytes_ - at, 0, 4);
        if (at < early + kBlocks)
          ptx::copy_part_async<4>(scale_slot() + at, words + (bytes > 0 ? at : 0), bytes);
      }
      early_bytes_ |= early;
    }
  }

  // After a load, or in place of one. Once all stages have had their turn, it leads to the oldest.
  RAPT_DEVICE void advance() {
    ptx::cp_async_commit();
    stage_ = stage_ + kStageBytes == Stages * kStageBytes ? 0 : stage_ + kStageBytes;
    early_bytes_ <<= 4;
  }

  // Waits for the oldest stage, which the warp may then read until its next __syncwarp. Each lane
  // widens the scales of the row that it found, once for the whole warp.
  RAPT_DEVICE void wait(bool row_scales) {
    ptx::cp_async_wait<Stages - 1>();
    if constexpr (BlockScaled) {
      uint32_t factors[core::greater(kBlocks, 4)] = {};
      if (row_scales) {
        const uint32_t bits = own_row_scale();
#pragma unroll
        for (uint32_t& factor : factors) factor = own(bits, power_of(bits));
      } else {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) factors[block] = own_block_scale(block);
      }
#pragma unroll
      for (int n = 0; n < kBlocks; n += 4)
        ptx::store_shared(factor_slot(lane_id()) + 4 * n,
                          {factors[n], factors[n + 1], factors[n + 2], factors[n + 3]});
    }
    __syncwarp();
  }

  RAPT_DEVICE Tile keys() const { return {memory_ + stage_}; }
  RAPT_DEVICE Tile values() const { return {memory_ + stage_ + Tile::kBytes}; }

  // Of the 16 rows from `first_row`, the factors of the four whose scores the lane holds, for four
  // blocks from `first_block`. Those of V are powers of 2.
  RAPT_DEVICE void load_factors(float (&to)[4][4], int first_row, int first_block) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const uint4 four = ptx::load_shared(factor_slot(first_row + scored_key(n)) + 4 * first_block);
      memcpy(to[n], &four, sizeof four);
    }
  }

  // With row scales, multiplies P by what V's factors leave of them.
  RAPT_DEVICE void weigh(float (&p)[8]) const {
    const uint32_t bits = own_row_scale();
    const float own_rest =
        exact_product(__uint_as_float(bits), __uint_as_float(254 * kExponent - power_of(bits)));
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float rest = __shfl_sync(kWholeWarp, own_rest, 16 + scored_key(n));
      p[Fragment::index(0, n)] *= rest, p[Fragment::index(1, n)] *= rest;
    }
  }

 private:
  static constexpr uint32_t kExponent = 1 << core::kFloatMantissaBits;  // its lowest bit

  // That of the tensor in which the lane finds its row.
  template <class T>
  static RAPT_DEVICE T own(T of_k, T of_v) {
    return lane_id() < 16 ? of_k : of_v;
  }

  struct Strides {
    uint32_t page;
    uint32_t token;

    Strides() = default;
    template <class InUnits>
    RAPT_DEVICE Strides(const core::View& k, const core::View& v, InUnits in_units)
        : page(hint::no_hoist(in_units(own(k.outer_stride, v.outer_stride)))),
          token(hint::no_hoist(in_units(own(k.token_stride, v.token_stride)))) {}

    RAPT_DEVICE uint32_t offset_of(FoundKey key) const {
      return key.page * page + key.token * token;
    }
  };

  RAPT_DEVICE uint32_t scale_slot() const {
    return memory_ + stage_ + kScalesAt + kScaleSlot * lane_id();
  }

  RAPT_DEVICE uint32_t factor_slot(int row) const {
    return memory_ + Stages * kStageBytes + kFactorSlot * row;
  }

  // These three are of the oldest stage.
  RAPT_DEVICE uint32_t own_scales() const {
    return scale_slot() + (early_bytes_ >> 4 * Stages & 15);
  }

  RAPT_DEVICE uint32_t own_row_scale() const {
    uint32_t bits;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(bits) : "r"(own_scales()) : "memory");
    return bits;
  }

  // Byte 0 is a subnormal, and infinity times 0 makes 255 a NaN.
  RAPT_DEVICE uint32_t own_block_scale(int block) const {
    uint32_t byte;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(own_scales() + block) : "memory");
    float scale = __uint_as_float(max(byte * kExponent, kExponent / 2));
    asm("fma.rn.f32 %0, %0, 0f00000000, %0;" : "+f"(scale));
    return __float_as_uint(scale);
  }

  // It is normal, and so is its reciprocal.
  static RAPT_DEVICE uint32_t power_of(uint32_t bits) {
    return core::clamp(bits & 255 * kExponent, kExponent, 253 * kExponent);
  }

  const core::Problem& problem_;
  const uint32_t memory_;
  const char* const chunks_[2];  // the lane's in the first row of k, and of v
  const Strides rows_;           // in chunks
  uint32_t stage_ = 0;           // in bytes
  const char* first_scales_;
  Strides scales_;  // in bytes
  int scale_bytes_;
  uint32_t early_bytes_ = 0;  // before the scales in the lane's slot: 4 bits for each stage
};

}  // namespace rapt::cuda::decode
