// A warp's rows of q for the byte main loop: in float16 whatever their type, with a factor for each
// row, or with BlockScaled for each block of one. A lane has four neighbouring columns in each 16.
#pragma once

#include "cuda/collective/block_scales.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/sm80/decode/key_finder.cuh"

namespace rapt::cuda::decode {

template <int Dim, bool BlockScaled>
class HalfQueries {
  static constexpr int kSteps = Dim / 16;
  static constexpr int kBlocks = BlockScaled ? Dim / core::kScaleBlock : 1;
  static constexpr int kFactorsAt = 16 * Dim * 2;
  static constexpr int kSharedFactorBytes = BlockScaled ? 4 * kBlocks : 0;  // of a row

 public:
  // Beside the widest O accumulator the registers have no room for them. All warps then have the
  // same rows.
  static constexpr int kSharedBytes = Dim > 128 ? kFactorsAt + 16 * kSharedFactorBytes : 0;

  RAPT_DEVICE explicit HalfQueries(uint32_t memory) : memory_(memory) {}

  // As they are stored. Nothing waits for them here.
  RAPT_DEVICE void load(const Job& job, const core::WorkTile& work, int first_row) {
    core::is_quantized(job.problem.q) ? load<1>(job, work, first_row)
                                      : load<2>(job, work, first_row);
  }

  // The whole CTA calls this, after load().
  RAPT_DEVICE void convert(const Job& job, const core::WorkTile& work, int first_row) {
    const core::Element element = job.problem.q.element;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r == 1 && has_few_rows(job, work, first_row)) break;
      if (element == core::Element::bf16) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) move_to_float16(r, block);
      } else if (element == core::Element::f16) {
#pragma unroll
        for (float& factor : factors_[r]) factor = 1;
      } else {
        widen(r, element);
      }
    }
    if constexpr (kSharedBytes > 0) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        if (step % kWarps == threadIdx.x / 32)
          ptx::store_shared(chunk(step),
                            {pairs_[step][0], pairs_[step][1], pairs_[step][2], pairs_[step][3]});
#pragma unroll
      for (int at = 0; BlockScaled && at < 2 * kBlocks; at += 4) {
        uint4 four;
        memcpy(&four, &factors_[at / kBlocks][at % kBlocks], sizeof four);
        if (threadIdx.x < 32 && lane_id() % 4 == 0)
          ptx::store_shared(four_factors(at / kBlocks, at % kBlocks), four);
      }
      __syncthreads();
    }
  }

  // The A operand for 16 columns.
  RAPT_DEVICE void get(uint32_t (&to)[4], int step) const {
    if constexpr (kSharedBytes > 0) {
      const uint4 four = ptx::load_shared(chunk(step));
      memcpy(to, &four, sizeof to);
    } else {
      memcpy(to, pairs_[step], sizeof to);
    }
  }

  RAPT_DEVICE float row_factor(int r) const { return factors_[r][0]; }

  // Those of up to four blocks.
  RAPT_DEVICE void get_factors(float (&to)[4], int r, int first_block) const {
    if constexpr (kSharedBytes > 0) {
      const uint4 four = ptx::load_shared(four_factors(r, first_block));
      memcpy(to, &four, sizeof to);
    } else {
      memcpy(to, factors_[r], sizeof factors_[r]);
    }
  }

 private:
  RAPT_DEVICE uint32_t chunk(int step) const { return memory_ + 16 * (32 * step + lane_id()); }

  RAPT_DEVICE uint32_t four_factors(int r, int first_block) const {
    return memory_ + kFactorsAt + Fragment::tile_row(0, r) * kSharedFactorBytes + 4 * first_block;
  }

  template <int Bytes>
  RAPT_DEVICE void load(const Job& job, const core::WorkTile& work, int first_row) {
    const core::Operand& q = job.problem.q;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r == 1 && has_few_rows(job, work, first_row)) break;
      const QueryPlace place(job, work, first_row, r);
      const auto* words = reinterpret_cast<const uint32_t*>(
          row_address<Bytes>(q, place.offset + lane_id() % 4 * 4));
#pragma unroll
      for (int at = 0; at < kSteps * Bytes; ++at) {
        const int step = at / Bytes, word = at % Bytes;
        pairs_[step][r + 2 * word] =
            ptx::load_bits_if(16 * step < place.columns, words + 4 * Bytes * step + word);
      }
      if constexpr (BlockScaled && Bytes == 1) {
        const uint8_t* scales =
            scale_bytes(q) +
            core::query_offset(q.scales, work.sequence, place.row.head, place.row.query);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          factors_[r][block] =
              __uint_as_float(ptx::load_byte_if(32 * block < place.columns, scales + block));
      }
    }
  }

  RAPT_DEVICE void widen(int r, core::Element element) {
#pragma unroll
    for (float& factor : factors_[r])
      factor =
          BlockScaled ? __uint_as_float(ptx::scales_in_bf16(__float_as_uint(factor), 0) << 16) : 1;
#pragma unroll
    for (auto& pairs : pairs_) {
      const uint32_t fp8 = pairs[r];
#pragma unroll
      for (int pair = 0; pair < 2; ++pair)
        pairs[r + 2 * pair] = element == kCommonFp8 ? ptx::fp8_to_f16<kCommonFp8>(fp8, pair)
                                                    : ptx::fp8_to_f16<kRareFp8>(fp8, pair);
    }
  }

  // Multiplies a bfloat16 block by the power of 2 that brings its largest element near the top of
  // float16's range. Elements down to 2^-31 of it stay exact.
  RAPT_DEVICE void move_to_float16(int r, int block) {
    constexpr uint32_t kTopExponent = 14;
    constexpr uint32_t kExponents = 0x7F807F80;
    constexpr int kPairs = 2 * kSteps / kBlocks;
    const auto pair = [&](int n) -> uint32_t& {
      return pairs_[(block * kPairs + n) / 2][r + n % 2 * 2];
    };
    uint32_t largest = 0;
#pragma unroll
    for (int n = 0; n < kPairs; ++n) largest = __vmaxu2(largest, pair(n) & kExponents);
    largest = max(largest >> 16, largest & 0xFFFF) >> 7;
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
    const uint32_t inverse = (max(largest, kTopExponent + 1) - kTopExponent)
                             << core::kFloatMantissaBits;
    const float power =
        __uint_as_float((2 * core::kFloatBias << core::kFloatMantissaBits) - inverse);
#pragma unroll
    for (int n = 0; n < kPairs; ++n)
      pair(n) = ptx::pack<core::Element::f16>(__uint_as_float(pair(n) << 16) * power,
                                              __uint_as_float(pair(n) & 0xFFFF0000) * power);
    factors_[r][block] = __uint_as_float(inverse);
  }

  const uint32_t memory_;
  uint32_t pairs_[kSteps][4] = {};
  float factors_[2][kBlocks] = {};  // before convert(), the bits of E8M0 scales
};

}  // namespace rapt::cuda::decode
