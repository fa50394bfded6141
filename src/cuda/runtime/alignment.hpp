// Whether a tensor's rows suit wide loads and stores.
#pragma once

#include "core/problem.hpp"

namespace rapt::cuda {

// Whether rows are contiguous and each starts on a multiple of `bytes`, which is a power of 2.
RAPT_SHARED bool has_aligned_rows(const core::View& view, int bytes) {
  const auto strides =
      static_cast<uint64_t>(view.outer_stride | view.head_stride | view.token_stride);
  const uint64_t bits = reinterpret_cast<uintptr_t>(view.data) | strides * bytes_of(view.element);
  return view.dim_stride == 1 && bits % bytes == 0;
}

}  // namespace rapt::cuda
