// The descriptors by which tcgen05 finds its operands. ptxas checks none of their bits.
#pragma once

#include "core/formats/elements.hpp"

namespace rapt::cuda::ptx::tcgen05 {

inline constexpr int kLanes = 128;      // of tensor memory, and so the rows of every product here
inline constexpr int kColumns = 512;    // of tensor memory
inline constexpr int kStepBytes = 32;   // of the summed axis, in one instruction
inline constexpr int kStepColumns = 8;  // the same for an A in tensor memory

// The scales of 128 rows for four steps, in shared memory and in tensor memory. Row r's are the
// word at scale_word_offset(r).
inline constexpr int kScaleTileSteps = 4;
inline constexpr int kScaleTileBytes = 512;
inline constexpr int kScaleTileColumns = 4;

RAPT_SHARED constexpr uint32_t scale_word_offset(uint32_t row) {
  return row % 32 * 16 + row / 32 * 4;
}

RAPT_SHARED constexpr uint32_t tensor_address(uint32_t lane, uint32_t column) {
  return (lane << 16) + column;
}

// A matrix in shared memory. Addresses and strides count in 16 bytes.
class SharedDescriptor {
 public:
  // Rows of `span` bytes along the summed axis, under the swizzle of that size.
  RAPT_SHARED static constexpr SharedDescriptor k_major(uint32_t address, uint32_t span) {
    return {address, 16, 8 * span, span};
  }

  // One such row for each index of the summed axis. A row goes on `box_bytes` further.
  RAPT_SHARED static constexpr SharedDescriptor mn_major(uint32_t address, uint32_t span,
                                                         uint32_t box_bytes) {
    return {address, box_bytes, 8 * span, span};
  }

  RAPT_SHARED static constexpr SharedDescriptor scale_tile(uint32_t address) {
    return {address, 16, 128, 0};
  }

  // The descriptor of what starts `byte` further on.
  RAPT_SHARED constexpr uint64_t at(uint32_t byte) const {
    return uint64_t{high_} << 32 | (low_ + (byte >> 4));
  }

 private:
  static constexpr uint32_t kVersion = 1 << 14;

  RAPT_SHARED constexpr SharedDescriptor(uint32_t address, uint32_t leading_bytes,
                                         uint32_t stride_bytes, uint32_t swizzle_bytes)
      : low_((address >> 4 & 0x3FFF) | leading_bytes >> 4 << 16),
        high_(stride_bytes >> 4 | kVersion | swizzle_code(swizzle_bytes) << 29) {}

  RAPT_SHARED static constexpr uint32_t swizzle_code(uint32_t bytes) {
    return bytes == 128 ? 2 : bytes == 64 ? 4 : bytes == 32 ? 6 : 0;
  }

  uint32_t low_;
  uint32_t high_;
};

enum class Major : uint8_t { k, mn };

// For a product of 128 rows by `columns`, with a K-major A and float32 sums. With 8-bit elements
// it is block-scaled, by E8M0 bytes.
RAPT_SHARED constexpr uint32_t instruction_descriptor(core::Element a, core::Element b,
                                                      Major b_major, uint32_t columns) {
  using enum core::Element;
  constexpr uint32_t kFloat32Sums = 1 << 4;
  constexpr uint32_t kE8m0Scales = 1 << 23;
  const uint32_t a_type = a == bf16 || a == e5m2 ? 1 : 0;
  const uint32_t b_type = b == bf16 || b == e5m2 ? 1 : 0;
  return (a == f16 || a == bf16 ? kFloat32Sums : kE8m0Scales) | a_type << 7 | b_type << 10 |
         (b_major == Major::mn ? 1 << 16 : 0) | columns / 8 << 17 | kLanes / 16 << 24;
}

// A block-scaled instruction's descriptor, made to take this byte of each word of scales.
RAPT_SHARED constexpr uint32_t with_scale_byte(uint32_t instruction, uint32_t byte) {
  return instruction | byte << 4 | byte << 29;
}

}  // namespace rapt::cuda::ptx::tcgen05
