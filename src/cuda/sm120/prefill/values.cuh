// The two ways in which a warp's 16 rows compute PV.
#pragma once

#include <cuda_fp8.h>

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm120/prefill/scores.cuh"

namespace rapt::cuda::sm120 {

// For an e4m3 V whose blocks of 32 tokens are the instruction's. P is quantised to MXFP8 too.
template <int Keys, int Dim>
class ScaledValues {
 public:
  struct alignas(128) Stage {
    using Tile = SharedTile<Keys, Dim, 1>;
    static constexpr int kLoaders = Keys / kWarpLoads * 32;  // the threads that fetch a tile
    static constexpr int kScales = Keys / core::kScaleBlock * Dim;
    using Fetched = FetchedScales<core::ceil_div(kScales, kLoaders)>;

    char fp8[Tile::kBytes];
    uint16_t scale_pairs[Keys / core::kScaleBlock][Dim / 2];

    RAPT_DEVICE Tile tile() const { return {ptx::shared_address(fp8)}; }

    RAPT_DEVICE Fetched fetch(const Job& job, const core::WorkTile& work, uint32_t first_key,
                              int first_row) {
      const core::Operand& v = job.problem.v;
      const uint32_t key = first_key + first_row + lane_id() % kWarpLoads;
      tile().template copy_rows<kWarpLoads>(first_row, StoredRow::of_key(v, job, work, key).fp8,
                                            job.problem.v_dim);
      Fetched fetched;
#pragma unroll
      for (int index = 0; index < kScales; index += kLoaders) {
        const uint32_t own = (index + threadIdx.x) % kScales;
        // The block's first readable key if it has one, and otherwise one that is not readable.
        const uint32_t first = first_key + own / Dim * core::kScaleBlock;
        const uint32_t reader =
            core::clamp<uint32_t>(work.sequence.keys.begin, first, first + core::kScaleBlock - 1);
        fetched.bytes[index / kLoaders] =
            StoredRow::of_key(v, job, work, reader).scale(v, own % Dim, job.problem.v_dim);
      }
      return fetched;
    }

    RAPT_DEVICE void place(const Fetched& fetched) {
      auto* bytes = reinterpret_cast<uint8_t*>(scale_pairs);
#pragma unroll
      for (int index = 0; index < kScales; index += kLoaders)
        if (index + threadIdx.x < kScales)
          bytes[index + threadIdx.x] = fetched.bytes[index / kLoaders];
    }
  };

  float o_accum[Dim / 2] = {};

  template <bool HasModifiers>
  RAPT_DEVICE void rescale(const Softmax<HasModifiers>& softmax) {
    softmax.rescale(o_accum);
    softmax.rescale(rounded_row_sums_);
  }

  template <int N>
  RAPT_DEVICE void add(const float (&p)[N], const Stage& stage, int first_key) {
#pragma unroll
    for (int key = 0; key < 2 * N; key += core::kScaleBlock)
      add_block(quantize(p + key / 2), stage, first_key + key);
  }

  // Makes the epilogue divide by the sum of P as it was rounded, which cancels much of that
  // rounding, while the LSE keeps the exact row sum. Also puts the columns in Fragment's order.
  template <bool HasModifiers>
  RAPT_DEVICE void finish(const Softmax<HasModifiers>& softmax) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float row_sum = softmax.state(r).row_sum;
      const float factor = row_sum == 0 ? 0 : row_sum / rounded_row_sums_[2 * r];
#pragma unroll
      for (int first = 2 * r; first < Dim / 2; first += 8) sort_columns(o_accum + first, factor);
    }
  }

 private:
  static constexpr auto kE4m3 = core::Element::e4m3;

  // As the A operand. A lane's keys stay where the scores left them: its k = 4t to 4t + 3 are keys
  // 2t, 2t + 1, 2t + 8 and 2t + 9.
  struct QuantizedP {
    uint32_t fp8[4];
    ptx::ScaleByte scale;
  };

  // Each row's 32 values of P get a scale of their own, so that small ones are not lost.
  static RAPT_DEVICE QuantizedP quantize(const float* p) {
    QuantizedP block{};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float largest = 0;
#pragma unroll
      for (int n = 0; n < 8; ++n) largest = fmaxf(largest, p[Fragment::index(r, n)]);
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
      const uint32_t scale = core::block_scale(largest, kE4m3, core::Rounding::up);
      const float inverse = core::float_of((2 * ptx::kUnitScale - scale) << 23);
      const auto scaled = [&](int n) { return p[Fragment::index(r, n)] * inverse; };
#pragma unroll
      for (int n = 0; n < 8; n += 4)
        block.fp8[n / 2 + r] =
            __nv_fp8x4_e4m3(float4{scaled(n), scaled(n + 1), scaled(n + 2), scaled(n + 3)}).__x;
      if (lane_id() % 2 == r) block.scale.word = scale;
    }
    return block;
  }

  // ldmatrix transposes pairs of bytes. Separating each pair gives the keys in P's order, for one
  // product over the even columns of 16 and one over the odd.
  RAPT_DEVICE void add_block(const QuantizedP& p, const Stage& stage, int first_key) {
    const uint32_t ones[2] = {0x38383838, 0x38383838};  // in e4m3
    ptx::mma_block_scaled<kE4m3, kE4m3>(rounded_row_sums_, p.fp8, p.scale, ones,
                                        {ptx::kUnitScale, 0});
    const uint16_t* scale_pairs = stage.scale_pairs[first_key / core::kScaleBlock] + lane_id() / 4;
#pragma unroll
    for (int step = 0; step < Dim / 32; ++step) {
      uint32_t early[4];
      uint32_t late[4];
      ptx::load_matrices_transposed(early, stage.tile().fragment(first_key, step));
      ptx::load_matrices_transposed(late, stage.tile().fragment(first_key + 16, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int sixteen = 2 * step + i / 2;
        const uint16_t odd = i % 2;
        const uint32_t bytes = odd != 0 ? 0x7531 : 0x6420;
        const uint32_t b[2] = {__byte_perm(early[i - odd], early[i - odd + 1], bytes),
                               __byte_perm(late[i - odd], late[i - odd + 1], bytes)};
        ptx::mma_block_scaled<kE4m3, kE4m3>(o_accum + 8 * sixteen + 4 * odd, p.fp8, p.scale, b,
                                            {scale_pairs[8 * sixteen], odd});
      }
    }
  }

  // One row's 16 columns. Lane t of a quad has columns 4t, 4t + 2, 4t + 1 and 4t + 3 in elements 0,
  // 1, 4 and 5, and needs 2t, 2t + 1, 2t + 8 and 2t + 9 there.
  static RAPT_DEVICE void sort_columns(float* row, float factor) {
    const float own[4] = {row[0], row[4], row[1], row[5]};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int holder = n / 2 * 2 + lane_id() % 4 / 2;
      const float low = __shfl_sync(kWholeWarp, own[n % 2], holder, 4);
      const float high = __shfl_sync(kWholeWarp, own[n % 2 + 2], holder, 4);
      row[Fragment::index(0, n)] = (lane_id() % 2 == 0 ? low : high) * factor;
    }
  }

  float rounded_row_sums_[4] = {};
};

// For any other V. It is dequantised to bfloat16, exactly, on its way into shared memory.
template <int Keys, int Dim>
class DequantizedValues {
 public:
  struct alignas(128) Stage {
    using Tile = SharedTile<Keys, Dim>;
    struct Fetched {};

    char values[Tile::kBytes];

    RAPT_DEVICE Fetched fetch(const Job& job, const core::WorkTile& work, uint32_t first_key,
                              int first_row) {
      const core::Operand& v = job.problem.v;
      const int tile_row = first_row + lane_id() % kWarpLoads;
      const StoredRow row = StoredRow::of_key(v, job, work, first_key + tile_row);
#pragma unroll 1
      for (int eight = lane_id() / kWarpLoads; eight < Dim / 8; eight += 32 / kWarpLoads) {
        const bool stored = row.fp8 != nullptr && 8 * eight < job.problem.v_dim;
        *reinterpret_cast<uint4*>(values + Tile{0}.chunk(tile_row, eight)) =
            stored ? dequantize_eight(v, row, 8 * eight) : uint4{};
      }
      return {};
    }

    RAPT_DEVICE void place(const Fetched&) {}
  };

  float o_accum[Dim / 2] = {};

  template <bool HasModifiers>
  RAPT_DEVICE void rescale(const Softmax<HasModifiers>& softmax) {
    softmax.rescale(o_accum);
  }

  template <int N>
  RAPT_DEVICE void add(const float (&p)[N], const Stage& stage, int first_key) {
    const typename Stage::Tile tile{ptx::shared_address(stage.values)};
    uint32_t packed[N / 2];
    pack_p<kBf16>(packed, p);
#pragma unroll
    for (int key = 0; key < 2 * N; key += 16) {
#pragma unroll
      for (int step = 0; step < Dim / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, tile.fragment(first_key + key, step));
        ptx::mma<kBf16>(o_accum + 8 * step, packed + key / 4, b);
        ptx::mma<kBf16>(o_accum + 8 * step + 4, packed + key / 4, b + 2);
      }
    }
  }

  template <bool HasModifiers>
  RAPT_DEVICE void finish(const Softmax<HasModifiers>&) {}

 private:
  static constexpr auto kBf16 = core::Element::bf16;

  static RAPT_DEVICE uint4 dequantize_eight(const core::Operand& v, StoredRow row, int column) {
    const auto fp8 = *reinterpret_cast<const uint2*>(row.fp8 + column);
    const bool along_dims = v.scaling == core::Scaling::blocks_of_dims;
    const uint8_t* scales =
        row.scales + (along_dims ? column / core::kScaleBlock : column) * v.scales.dim_stride;
    const int64_t step = along_dims ? 0 : v.scales.dim_stride;
    const auto pair = [&](int i) {
      return ptx::scales_in_bf16(scales[i * step], scales[(i + 1) * step]);
    };
    const uint4 factors{pair(0), pair(2), pair(4), pair(6)};
    return detail::dequantize_eight<kBf16>(v.element, fp8, factors);
  }
};

}  // namespace rapt::cuda::sm120
