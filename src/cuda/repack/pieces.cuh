// Reading and converting a piece of a row whose alignment and stride may be any.
#pragma once

#include <type_traits>

#include "core/formats/scales.hpp"
#include "cuda/ptx/convert.cuh"

namespace rapt::cuda::repack {

template <int Bytes>
struct alignas(Bytes) Piece {
  uint32_t words[Bytes / 4];
};

template <int Width>
using Access =
    std::conditional_t<Width == 1, uint8_t,
                       std::conditional_t<Width == 2, uint16_t, Piece<(Width + 3) & ~3>>>;

// The compiler cannot tell that of an address which comes from shared memory or another lane.
template <class T, class Address>
RAPT_DEVICE T* as_global(Address address) {
  __builtin_assume(__isGlobal(reinterpret_cast<T*>(address)));
  return reinterpret_cast<T*>(address);
}

// Calls visit(a constant equal to `width`), which is a power of 2 up to Most.
template <int Most, class Visit>
RAPT_DEVICE void with_width(int width, Visit visit) {
  if constexpr (Most > 1) {
    if (width < Most) return with_width<Most / 2>(width, visit);
  }
  visit(std::integral_constant<int, Most>{});
}

// Takes a piece in accesses of Width bytes that lie `step` apart. Only the first `count`
// of those are inside the row, and the others read as zeros.
template <int Width, int Bytes>
RAPT_DEVICE Piece<Bytes> load_piece(const char* from, int64_t step, int count) {
  Access<Width> parts[Bytes / Width] = {};
#pragma unroll
  for (int i = 0; i < Bytes / Width; ++i)
    if (i < count) parts[i] = *reinterpret_cast<const Access<Width>*>(from + i * step);
  Piece<Bytes> piece;
  memcpy(&piece, parts, Bytes);
  return piece;
}

RAPT_DEVICE float2 unpack_pair(core::Element element, uint32_t pair) {
  if (element == core::Element::f16) return ptx::unpack_f16(pair);
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

// N elements of 8 or 16 bits, before any scale.
template <int N, int Bytes>
RAPT_DEVICE void widen(float (&values)[N], const Piece<Bytes>& piece, core::Element element) {
  using core::Element;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    float2 pair;
    if constexpr (Bytes == N)
      pair = ptx::unpack_f16(element == Element::e4m3
                                 ? ptx::fp8_to_f16<Element::e4m3>(piece.words[i / 2], i % 2)
                                 : ptx::fp8_to_f16<Element::e5m2>(piece.words[i / 2], i % 2));
    else
      pair = unpack_pair(element, piece.words[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
}

// Four float32 values, or eight of a 16-bit `element`.
template <int N>
RAPT_DEVICE Piece<16> narrow(const float (&values)[N], core::Element element) {
  Piece<16> piece;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (N == 4)
      piece.words[i] = __float_as_uint(values[i]);
    else
      piece.words[i] = ptx::pack_as(element, values[2 * i], values[2 * i + 1]);
  }
  return piece;
}

// Whether narrowing to float16 has changed a value. A NaN counts as kept.
RAPT_DEVICE bool has_changed(const float (&values)[8], const Piece<16>& piece) {
  bool changed = false;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 pair = ptx::unpack_f16(piece.words[i / 2]);
    changed |= fabsf((i % 2 == 0 ? pair.x : pair.y) - values[i]) > 0;
  }
  return changed;
}

}  // namespace rapt::cuda::repack
