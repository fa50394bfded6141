// TMA's copies on the host.
#include "tcgen05/interpreter/tensor_map.hpp"

#include <algorithm>

#include "tcgen05/model/jobs.hpp"

namespace interpreter {

uint32_t TensorMap::box_bytes() const {
  uint32_t bytes = strides[0];
  for (uint32_t axis = 0; axis < rank; ++axis) bytes *= box[axis];
  return bytes;
}

bool tcgen05_encode_tensor_map(void* to, void* data, uint32_t element_bytes, uint32_t rank,
                               const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                               uint32_t swizzle_bytes) {
  if (rank == 0 || rank > 5 || reinterpret_cast<uint64_t>(data) % 16 != 0) return false;
  TensorMap map{static_cast<uint8_t*>(data),
                {},
                {element_bytes},
                {},
                rank,
                std::max(swizzle_bytes, 16U),
                TensorMap::kMark};
  for (uint32_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] - 1 >= uint64_t{1} << 32 || box[axis] - 1 >= 256) return false;
    if (axis > 0 && (strides[axis - 1] % 16 != 0 || strides[axis - 1] >> 40 != 0)) return false;
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    if (axis > 0) map.strides[axis] = strides[axis - 1];
  }
  // The driver also takes rows that are narrower than the swizzle.
  const uint32_t row_bytes = box[0] * element_bytes;
  if (row_bytes % 16 != 0 || (swizzle_bytes != 0 && row_bytes != swizzle_bytes)) return false;
  std::memcpy(to, &map, sizeof map);
  return true;
}

}  // namespace interpreter

// A load gives zeros outside the tensor, and a store leaves that part out.
void tcgen05_model::copy_tensor(Model& model, const Operation& operation) {
  const TensorCopy& copy = operation.copy;
  const auto& map = *static_cast<const interpreter::TensorMap*>(copy.map);
  const auto element_bytes = static_cast<int64_t>(map.strides[0]);
  const auto row_end = static_cast<int64_t>(map.sizes[0]) * element_bytes;
  const uint32_t row_bytes = map.box[0] * element_bytes;
  for (uint32_t done = 0; done < copy.bytes; done += kChunk) {
    int64_t offset = copy.at[0] * element_bytes + done % row_bytes;
    int64_t inside = offset < 0 ? 0 : std::clamp<int64_t>(row_end - offset, 0, kChunk);
    for (uint32_t axis = 1, row = done / row_bytes; axis < map.rank && inside > 0;
         row /= map.box[axis++]) {
      const int64_t at = int64_t{copy.at[axis]} + row % map.box[axis];
      if (static_cast<uint64_t>(at) >= map.sizes[axis])
        inside = 0;
      else
        offset += at * static_cast<int64_t>(map.strides[axis]);
    }
    uint8_t* chunk = model.shared + swizzled(copy.shared + done, map.swizzle_bytes, 7);
    if (operation.type == Operation::Type::tma_load) std::memset(chunk, 0, kChunk);
    if (inside == 0) continue;
    if (operation.type == Operation::Type::tma_load)
      std::memcpy(chunk, map.data + offset, inside);
    else
      std::memcpy(map.data + offset, chunk, inside);
  }
}
