// A worker's scratch memory.
#pragma once

#include "cpu/routines.hpp"

namespace rapt::cpu {

// Hands out whole cache lines, which may hold anything. With no memory it only measures.
struct Arena {
  std::byte* memory = nullptr;
  size_t used = 0;

  template <class T>
  RAPT_SHARED T* take(int64_t count) {
    void* taken = memory != nullptr ? memory + used : nullptr;
    used += core::round_up<size_t>(static_cast<size_t>(count) * sizeof(T), kCacheLine);
    return static_cast<T*>(taken);
  }
};

// The distance between scratch rows of `count` values. It is an odd number of cache lines, so that
// a column spreads over all the cache's sets.
template <class T>
RAPT_SHARED constexpr int64_t row_stride(int32_t count) {
  constexpr int32_t kPerLine = kCacheLine / sizeof(T);
  return int64_t{core::ceil_div(count, kPerLine) | 1} * kPerLine;
}

}  // namespace rapt::cpu
