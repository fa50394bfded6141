// The squared norm of a row of e4m3 values, to within a percent.
#pragma once

#include "core/formats/scales.hpp"
#include "cuda/ptx/convert.cuh"

namespace rapt::cuda {

// The row starts on 16 bytes, and `dim` is a multiple of 16. A scale for the head is left out.
// `block_scales` is null, or the row's E8M0 bytes, which lie `apart`.
template <int BlocksInFlight>
RAPT_DEVICE float squared_norm(const char* row, int dim, const uint8_t* block_scales,
                               uint32_t apart) {
  constexpr auto kFloat16Factor = int(core::Format<core::Element::e4m3>::kFloat16Factor);
  constexpr uint32_t kMagnitudes = 0x3F803F80;  // in float16's fields, that many times too small
  constexpr float kUnderflow = 0x1p-20F;        // what a block's squares may lose there
  float total = 0;
#pragma unroll 1
  for (int first = 0; first < dim; first += BlocksInFlight * core::kScaleBlock) {
    uint4 chunks[2 * BlocksInFlight];
#pragma unroll
    for (int i = 0; i < 2 * BlocksInFlight; ++i)
      chunks[i] = first + 16 * i < dim ? reinterpret_cast<const uint4*>(row + first)[i] : uint4{};
#pragma unroll
    for (int block = 0; block < BlocksInFlight; ++block) {
      __half2 squares{};
      const auto add = [&](uint32_t pair) {
        pair &= kMagnitudes;
        squares =
            __hfma2(reinterpret_cast<__half2&>(pair), reinterpret_cast<__half2&>(pair), squares);
      };
#pragma unroll
      for (const uint4 chunk : {chunks[2 * block], chunks[2 * block + 1]})
#pragma unroll
        for (const uint32_t word : {chunk.x, chunk.y, chunk.z, chunk.w})
          add(word << 7), add(word >> 1);
      const int index = first / core::kScaleBlock + block;
      float scale = index * core::kScaleBlock < dim ? kFloat16Factor : 0;
      if (block_scales != nullptr && scale != 0)
        scale *= core::widen_e8m0(block_scales[uint64_t{apart} * index]);
      total += (__low2float(squares) + __high2float(squares) + kUnderflow) * scale * scale;
    }
  }
  return total;
}

// For maxima over squared norms, which a NaN must not leave unchanged.
RAPT_DEVICE uint32_t ordered_bits(float square) { return __float_as_uint(square) & 0x7FFFFFFF; }

}  // namespace rapt::cuda
