// What code shared by the CPU and the GPU needs in place of the standard library.
#pragma once

#include <cstdint>

// Always inlined, so that the linker never picks a copy built for another instruction set.
#ifdef __CUDACC__
#define RAPT_SHARED __host__ __device__ __forceinline__
#else
#define RAPT_SHARED [[gnu::always_inline]] inline
#endif

// Keeps a rarely run loop of a GPU kernel short.
#ifdef __CUDA_ARCH__
#define RAPT_NO_UNROLL _Pragma("unroll 1")
#else
#define RAPT_NO_UNROLL
#endif

namespace rapt::core {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr int32_t kMaxTokens = INT32_MAX;

template <class T>
RAPT_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
RAPT_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
RAPT_SHARED constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

RAPT_SHARED constexpr bool lies_in(int64_t value, int64_t least, int64_t most) {
  return least <= value && value <= most;
}

// For count >= 0. Does not overflow near T's largest value.
template <class T>
RAPT_SHARED constexpr T ceil_div(T count, T size) {
  return count > 0 ? (count - 1) / size + 1 : 0;
}

template <class T>
RAPT_SHARED constexpr T round_up(T count, T size) {
  return ceil_div(count, size) * size;
}

// The half-open interval [begin, end).
struct Range {
  int32_t begin = 0;
  int32_t end = 0;

  RAPT_SHARED constexpr bool empty() const { return end <= begin; }
  RAPT_SHARED constexpr int32_t size() const { return empty() ? 0 : end - begin; }
  RAPT_SHARED constexpr bool contains(int64_t index) const { return begin <= index && index < end; }
};

RAPT_SHARED constexpr Range intersect(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

}  // namespace rapt::core
