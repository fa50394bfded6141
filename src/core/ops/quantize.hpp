// Converting to and from 8 bits, one block of a row at a time.
#pragma once

#include "core/formats/scales.hpp"

namespace rapt::core {

// The elements of a row that are converted together. Their scale is one, and may be theirs alone.
RAPT_SHARED int32_t block_length(const Operand& narrow) {
  return narrow.scaling == Scaling::fp8_blocks ? narrow.block : block_of(narrow.element);
}

// The element offsets of a row and of one block's scale, and that block's columns.
struct RowBlock {
  int64_t wide = 0;
  int64_t narrow = 0;
  int64_t scale = 0;
  int64_t begin = 0;
  int64_t end = 0;

  // Block number `index` of a row of `dim` elements, given that row as its first block.
  RAPT_SHARED RowBlock nth(int64_t index, const Operand& of_narrow, int64_t dim) const {
    const int64_t length = block_length(of_narrow);
    return {wide, narrow, scale + index * of_narrow.scales.dim_stride, index * length,
            lesser((index + 1) * length, dim)};
  }
};

// The threads that share a block's columns: here just one.
struct OneLane {
  static constexpr int32_t kLanes = 1;
  RAPT_SHARED static int32_t lane() { return 0; }
  RAPT_SHARED static uint32_t largest(uint32_t own) { return own; }
};

RAPT_SHARED float load_wide(const View& wide, const RowBlock& block, int64_t column) {
  return load_real<float>(wide.data, wide.element, block.wide + column * wide.dim_stride);
}

// Infinities and NaN are left out, so that they cannot spoil their neighbours.
template <class Lanes = OneLane>
RAPT_SHARED float largest_finite(const View& wide, const RowBlock& block) {
  uint32_t amax = 0;
  for (int64_t column = block.begin + Lanes::lane(); column < block.end; column += Lanes::kLanes) {
    const uint32_t magnitude = magnitude_bits(load_wide(wide, block, column));
    amax = greater(amax, magnitude < kInfinityBits ? magnitude : 0U);
  }
  return float_of(Lanes::largest(amax));
}

// Chooses and writes the block's scale if it has one of its own; reads it if it is its head's.
template <class Lanes>
RAPT_SHARED float settle_scale(const View& wide, const Operand& narrow, const RowBlock& block,
                               Rounding rounding) {
  if (narrow.scaling == Scaling::per_head) return load_scale(narrow, block.scale, 0);
  const float amax = largest_finite<Lanes>(wide, block);
  if (narrow.scales.element == Element::e8m0) {
    const uint8_t bits = block_scale(amax, narrow.element, rounding);
    if (Lanes::lane() == 0) static_cast<uint8_t*>(narrow.scales.data)[block.scale] = bits;
    return widen_e8m0(bits);
  }
  // No later value joins a block, so it needs no headroom.
  const float scale = amax == 0 ? 1.0F : greater(amax / largest_float8(narrow.element), FLT_MIN);
  if (Lanes::lane() == 0) static_cast<float*>(narrow.scales.data)[block.scale] = scale;
  return scale;
}

template <class Lanes = OneLane>
RAPT_SHARED void quantize_block(const View& wide, const Operand& narrow, const RowBlock& block,
                                Rounding rounding, bool must_fit = false) {
  const float scale = settle_scale<Lanes>(wide, narrow, block, rounding);
  auto* row = static_cast<uint8_t*>(narrow.data) + block.narrow;
  for (int64_t column = block.begin + Lanes::lane(); column < block.end; column += Lanes::kLanes) {
    const float value = load_wide(wide, block, column);
    row[column * narrow.dim_stride] = must_fit && clips(value, scale, narrow.element)
                                          ? kNanByte
                                          : quantize_value(value, scale, narrow.element);
  }
}

// A whole tensor in both forms. Whichever axis MXFP8 is blocked along stands last.
struct Conversion {
  View wide;
  Operand narrow;
  int64_t outer = 0;
  int64_t heads = 0;
  int64_t tokens = 0;
  int64_t dim = 0;
  int64_t head_scales = 0;  // how many float32 scales there are: 1, heads, or outer * heads
  Rounding rounding = Rounding::up;
  bool quantizing = false;  // from `wide` to `narrow`, and not the other way

  RAPT_SHARED int64_t row_blocks() const { return ceil_div<int64_t>(dim, block_length(narrow)); }
  RAPT_SHARED int64_t blocks() const { return outer * heads * tokens * row_blocks(); }
};

// Blocks with neighbouring numbers are neighbours in memory, whichever axis they run along.
RAPT_SHARED RowBlock find_block(const Conversion& conversion, int64_t index) {
  const int64_t row_blocks = conversion.row_blocks();
  const int64_t head_blocks = row_blocks * conversion.tokens;
  const int64_t within = index % head_blocks;
  const bool along_memory = conversion.wide.dim_stride == 1;
  const int64_t token = along_memory ? within / row_blocks : within % conversion.tokens;
  const int64_t block = along_memory ? within % row_blocks : within / conversion.tokens;
  const int64_t head = index / head_blocks % conversion.heads;
  const int64_t outer = index / head_blocks / conversion.heads;
  const RowBlock row{conversion.wide.offset(outer, head, token),
                     conversion.narrow.offset(outer, head, token),
                     scale_offset(conversion.narrow, outer, outer, head, token)};
  return row.nth(block, conversion.narrow, conversion.dim);
}

// The steps of a conversion. Each does unit number `index`, in any order beside the others.
// Float32 scales are cleared, then raised to their values' largest magnitude, then finished.

RAPT_SHARED float& head_scale_at(const Conversion& conversion, int64_t index) {
  const View& scales = conversion.narrow.scales;
  const int64_t heads = greater<int64_t>(conversion.heads, 1);
  return static_cast<float*>(scales.data)[scales.offset(index / heads, index % heads, 0)];
}

struct ClearScale {
  RAPT_SHARED static void run(const Conversion& conversion, int64_t index) {
    head_scale_at(conversion, index) = 0;
  }
};

struct RaiseScale {
  RAPT_SHARED static void run(const Conversion& conversion, int64_t index) {
    const RowBlock block = find_block(conversion, index);
    const uint32_t amax = bits_of(largest_finite(conversion.wide, block));
    auto* scale = static_cast<uint32_t*>(conversion.narrow.scales.data) + block.scale;
#ifdef __CUDA_ARCH__
    if (amax > *static_cast<volatile uint32_t*>(scale)) atomicMax(scale, amax);
#else
    uint32_t seen = __atomic_load_n(scale, __ATOMIC_RELAXED);
    while (amax > seen && !__atomic_compare_exchange_n(scale, &seen, amax, true, __ATOMIC_RELAXED,
                                                       __ATOMIC_RELAXED)) {
    }
#endif
  }
};

struct FinishScale {
  RAPT_SHARED static void run(const Conversion& conversion, int64_t index) {
    float& scale = head_scale_at(conversion, index);
    scale = head_scale(scale, conversion.narrow.element);
  }
};

struct QuantizeBlock {
  RAPT_SHARED static void run(const Conversion& conversion, int64_t index) {
    quantize_block(conversion.wide, conversion.narrow, find_block(conversion, index),
                   conversion.rounding);
  }
};

struct DequantizeBlock {
  RAPT_SHARED static void run(const Conversion& conversion, int64_t index) {
    const RowBlock block = find_block(conversion, index);
    const View& wide = conversion.wide;
    const Operand& narrow = conversion.narrow;
    const float scale = load_scale(narrow, block.scale, 0);
    const uint8_t* row = static_cast<const uint8_t*>(narrow.data) + block.narrow;
    for (int64_t column = block.begin; column < block.end; ++column)
      store_real(wide.data, wide.element, block.wide + column * wide.dim_stride,
                 widen_float8(row[column * narrow.dim_stride], narrow.element) * scale);
  }
};

// Calls run_step(step, units) for each step. One must end before the next begins.
template <class RunStep>
void convert_in_steps(const Conversion& conversion, const RunStep& run_step) {
  if (!conversion.quantizing) return run_step(DequantizeBlock{}, conversion.blocks());
  run_step(ClearScale{}, conversion.head_scales);
  run_step(RaiseScale{}, conversion.head_scales > 0 ? conversion.blocks() : 0);
  run_step(FinishScale{}, conversion.head_scales);
  run_step(QuantizeBlock{}, conversion.blocks());
}

}  // namespace rapt::core
