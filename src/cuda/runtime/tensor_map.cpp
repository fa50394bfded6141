#include "cuda/runtime/tensor_map.hpp"

#include <array>
#include <numeric>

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
  // Boxes that lie side by side are loaded one after the other, but DRAM is quicker with both at
  // once.
  const auto promotion = extents.dim * bytes % 256 == 0 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                        : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
             view.data, sizes.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             span == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw core::Error(core::Fault::device, "describing a tensor to TMA failed with CUDA error " +
                                               std::to_string(status));
  return map;
}

core::Support has_32_bit_coordinates(const core::Problem& problem) {
  if (problem.query_capacity() * problem.q_heads > (1 << 30) ||
      problem.keys.capacity > INT32_MAX - 256)
    return core::Support::cannot("it counts rows and tokens in 32 bits");
  return {};
}

int64_t outer_extent(const core::Problem& problem, const core::Tokens& tokens) {
  if (tokens.storage == core::Storage::paged) return problem.pages.pool_pages;
  return tokens.storage == core::Storage::dense ? problem.batch : 1;
}

int32_t keys_in_box(const core::Problem& problem, int32_t tile_keys) {
  if (problem.keys.capacity == 0 || !has_mappable_strides(problem.k) ||
      !has_mappable_strides(problem.v))
    return 0;
  if (problem.keys.storage != core::Storage::paged) return tile_keys;
  // A box is whole swizzle periods of 8 rows, from one page.
  const int32_t common = std::gcd(problem.pages.page_size, tile_keys);
  return common % 8 == 0 ? common : 0;
}

CUtensorMap make_key_map(const core::Problem& problem, const core::View& view, int32_t dim,
                         int box_keys, int span) {
  const bool paged = problem.keys.storage == core::Storage::paged;
  const int64_t tokens = paged ? problem.pages.page_size : problem.keys.capacity;
  return make_tensor_map(view, {dim, problem.kv_heads, tokens, outer_extent(problem, problem.keys)},
                         1, box_keys, span);
}

}  // namespace rapt::cuda
