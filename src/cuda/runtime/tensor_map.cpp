#include "cuda/runtime/tensor_map.hpp"

#include <array>

#include "core/kernel.hpp"
#include "cuda/runtime/driver.hpp"

namespace rapt::cuda {

bool has_mappable_strides(const core::View& view) {
  const auto any = static_cast<uint64_t>(view.outer_stride | view.head_stride | view.token_stride);
  return any < (uint64_t{1} << 40) / bytes_of(view.element);
}

CUtensorMap make_tensor_map(const core::View& view, const MapExtents& extents, int box_heads,
                            int box_tokens, int span) {
  static auto* const encode =
      find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  if (encode == nullptr)
    throw core::Error(core::Fault::device, "the CUDA driver is too old for TMA");
  const int bytes = bytes_of(view.element);
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(extents.dim), wide(extents.heads), wide(extents.tokens),
                         wide(extents.outer)};
  const std::array strides{wide(bytes * view.head_stride), wide(bytes * view.token_stride),
                           wide(bytes * view.outer_stride)};
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(span / bytes),
                                      static_cast<cuuint32_t>(box_heads),
                                      static_cast<cuuint32_t>(box_tokens), 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
             view.data, sizes.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             span == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw core::Error(core::Fault::device, "describing a tensor to TMA failed with CUDA error " +
                                               std::to_string(status));
  return map;
}

}  // namespace rapt::cuda
