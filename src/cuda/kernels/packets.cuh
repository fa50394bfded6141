// Rows that a thread can move 16 bytes at a time.
#pragma once

#include "core/problem.hpp"

namespace rapt::cuda {

inline constexpr int kPacketBytes = 16;

inline bool has_whole_packets(const core::View& view, int32_t dim) {
  const int64_t elements = kPacketBytes / core::bytes_of(view.element);
  return view.dim_stride == 1 && reinterpret_cast<uintptr_t>(view.data) % kPacketBytes == 0 &&
         (dim | view.outer_stride | view.head_stride | view.token_stride) % elements == 0;
}

}  // namespace rapt::cuda
