// Rows that a thread can move 16 bytes at a time.
#pragma once

#include "cuda/runtime/alignment.hpp"

namespace rapt::cuda {

inline constexpr int kPacketBytes = 16;

inline bool has_whole_packets(const core::View& view, int32_t dim) {
  return has_aligned_rows(view, kPacketBytes) &&
         int64_t{dim} * core::bytes_of(view.element) % kPacketBytes == 0;
}

}  // namespace rapt::cuda
