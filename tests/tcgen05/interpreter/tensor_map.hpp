// What stands here for the driver's opaque CUtensorMap.
#pragma once

#include <cstdint>

namespace interpreter {

struct TensorMap {
  static constexpr uint32_t kMark = 0x7E4503A9;

  uint8_t* data;
  uint64_t sizes[5], strides[5];  // innermost first; strides in bytes
  uint32_t box[5];
  uint32_t rank, swizzle_bytes, mark;

  [[nodiscard]] uint32_t box_bytes() const;
};
static_assert(sizeof(TensorMap) <= 128);

// As cuTensorMapEncodeTiled: `strides` leaves out the first. False where that would refuse.
extern "C" __attribute__((visibility("default"))) bool tcgen05_encode_tensor_map(
    void* to, void* data, uint32_t element_bytes, uint32_t rank, const uint64_t* sizes,
    const uint64_t* strides, const uint32_t* box, uint32_t swizzle_bytes);

}  // namespace interpreter
