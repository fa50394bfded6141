// Vectors of any width, over the compiler's vector types and a few functions of an instruction set.
//
// Each instruction set is compiled with its own flags, and the linker keeps one copy of any inline
// function. So all code in simd/ and kernels/ is a template on the instruction set or always
// inlined, and calls no function of the standard library's headers.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "core/formats/elements.hpp"

namespace rapt::cpu {

using core::ceil_div;
using core::Element;
using core::greater;
using core::lesser;
using core::Range;
using core::round_up;

template <class T, int kLanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};
template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

template <class T>
RAPT_SHARED T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
RAPT_SHARED void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Calls body(n), with n a constant equal to `count`, which lies between 1 and kMost.
template <int kMost, class Body>
RAPT_SHARED void with_constant(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// What a kernel is compiled for. With kPairsOfBf16, a lane of a product's operand holds two
// bfloat16 values in place of one Real.
template <class InstructionSet, class RealType, bool kPairsOfBf16 = false>
struct Simd {
  using Isa = InstructionSet;
  using Real = RealType;
  using Unsigned = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  static constexpr int kLanes = Isa::kBytes / sizeof(Real);
  static constexpr bool kIsWide = Isa::kBytes == 64;  // such builds are tuned for a Zen 4
  static constexpr bool kPairs = kPairsOfBf16;
  static constexpr int kPerLane = kPairs ? 2 : 1;
  static constexpr Element kElement = sizeof(Real) == 4 ? Element::f32 : Element::f64;
  static constexpr Real kHidden = -INFINITY;
  static constexpr Real kLowest = sizeof(Real) == 4 ? -__FLT_MAX__ : -__DBL_MAX__;
  using Vec = Vector<Real, kLanes>;
  using Bits = Vector<Unsigned, kLanes>;

  // A Zen 4 multiplies a 64-byte vector as two halves, so one half takes half the time.
  static constexpr bool kHasHalves = kIsWide && kElement == Element::f32;
  using Half = Vector<Real, kLanes / 2>;

  RAPT_SHARED static Vec load(const void* from) { return read<Vec>(from); }
  RAPT_SHARED static void store(void* to, Vec value) { write(to, value); }
  RAPT_SHARED static Bits bits(Vec value) { return __builtin_bit_cast(Bits, value); }
  RAPT_SHARED static Vec from_bits(Bits value) { return __builtin_bit_cast(Vec, value); }
  RAPT_SHARED static Vec splat(Real value) { return splat(value, Lanes{}); }

  // All ones in so many bytes, and then zeros.
  RAPT_SHARED static Bits first_bytes(int32_t count) {
    Vector<int8_t, Isa::kBytes> places;
    for (int place = 0; place < Isa::kBytes; ++place) places[place] = static_cast<int8_t>(place);
    return __builtin_bit_cast(Bits, places < static_cast<int8_t>(count));
  }

  // a * b + c
  RAPT_SHARED static Vec mul_add(Vec a, Vec b, Vec c) { return Isa::mul_add(a, b, c); }
  // NaN where `b` is. A NaN in `a` may be dropped.
  RAPT_SHARED static Vec max(Vec a, Vec b) { return Isa::max(a, b); }

  // One step of a matrix product, on a Vec or a Half.
  template <class Operand>
  RAPT_SHARED static Operand add_product(Operand a, Operand b, Operand sum) {
    if constexpr (kPairs) {
      return Isa::dot_pairs(a, b, sum);
    } else {
      return Isa::mul_add(a, b, sum);
    }
  }

  RAPT_SHARED static Half low_half(Vec value) { return read<Half>(&value); }

  // The new lanes repeat the half's last.
  RAPT_SHARED static Vec extend(Half low) { return extend(low, Lanes{}); }

  // Rounds to bfloat16, ties away from zero, and puts both in one lane.
  RAPT_SHARED static Vec pair(Vec low, Vec high) {
    return from_bits((bits(low) + 0x8000) >> 16 | ((bits(high) + 0x8000) & 0xFFFF0000));
  }

  // Rounds likewise, and stores the lanes as adjacent bfloat16 values.
  RAPT_SHARED static void store_bf16(void* to, Vec value) {
    write(to, __builtin_convertvector((bits(value) + 0x8000) >> 16, Vector<uint16_t, kLanes>));
  }

  // Transposes kLanes vectors in place.
  RAPT_SHARED static void transpose(Vec* rows) { transpose_from<1>(rows); }

  // Folds each kTo / kFrom vectors into one. Folded from 1 to kLanes, in any stages, lane i holds
  // the sum of the lanes of vector i.
  template <int kFrom, int kTo>
  RAPT_SHARED static Vec fold(const Vec* rows) {
    if constexpr (kFrom == kTo) {
      return rows[0];
    } else {
      constexpr int kStep = kTo / 2;
      const Vec a = fold<kFrom, kStep>(rows);
      const Vec b = fold<kFrom, kStep>(rows + kStep / kFrom);
      return deinterleave<kStep, 0>(a, b) + deinterleave<kStep, 1>(a, b);
    }
  }

  // Every lane of the result holds the greatest lane.
  template <int kStep = 1>
  RAPT_SHARED static Vec max_of_lanes(Vec value) {
    if constexpr (kStep == kLanes) {
      return value;
    } else {
      return max_of_lanes<kStep * 2>(
          max(deinterleave<kStep, 0>(value, value), deinterleave<kStep, 1>(value, value)));
    }
  }

  RAPT_SHARED static Real sum_of_lanes(Vec value) {
    Real sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += value[lane];
    return sum;
  }

 private:
  using Lanes = std::make_integer_sequence<int, kLanes>;

  template <int... kLane>
  RAPT_SHARED static Vec splat(Real value, std::integer_sequence<int, kLane...> /*unused*/) {
    return Vec{(static_cast<void>(kLane), value)...};
  }

  // The even (or odd) lanes of a and then of b within each 16 bytes; in later steps, their even
  // (or odd) groups of 16 bytes. Every instruction set has one instruction for each.
  static constexpr int source_lane(int lane, int step, int odd) {
    constexpr int kGroup = 16 / sizeof(Real);
    const int unit = step < kGroup ? 1 : kGroup;
    const int span = step < kGroup ? kGroup : kLanes;
    const int picked = lane % span / unit * 2 + odd;
    return picked * unit / span * kLanes + lane / span * span + picked * unit % span + lane % unit;
  }

  template <int... kSource>
  RAPT_SHARED static Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kSource...);
#else
    return __builtin_shuffle(a, b, Bits{kSource...});
#endif
  }

  template <int... kLane>
  RAPT_SHARED static Vec extend(Half low, std::integer_sequence<int, kLane...> /*unused*/) {
    const Vec whole = Isa::whole_of(low);
    return shuffle<lesser(kLane, kLanes / 2 - 1)...>(whole, whole);
  }

  template <int kStep, int kOdd, int... kLane>
  RAPT_SHARED static Vec deinterleave(Vec a, Vec b,
                                      std::integer_sequence<int, kLane...> /*unused*/) {
    return shuffle<source_lane(kLane, kStep, kOdd)...>(a, b);
  }

  template <int kStep, int kOdd>
  RAPT_SHARED static Vec deinterleave(Vec a, Vec b) {
    return deinterleave<kStep, kOdd>(a, b, Lanes{});
  }

  template <int kStep>
  RAPT_SHARED static void transpose_from(Vec* rows) {
    if constexpr (kStep < kLanes) {
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) {
        if ((row & kStep) != 0) continue;
        const Vec even = deinterleave<kStep, 0>(rows[row], rows[row + kStep]);
        rows[row + kStep] = deinterleave<kStep, 1>(rows[row], rows[row + kStep]);
        rows[row] = even;
      }
      transpose_from<kStep * 2>(rows);
    }
  }
};

// Reads a square of vectors with load(row), and hands its columns to store(column, vector).
template <class S, class Load, class Store>
RAPT_SHARED void transpose(const Load& load, const Store& store) {
  typename S::Vec square[S::kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < S::kLanes; ++row) square[row] = load(row);
  S::transpose(square);
#pragma GCC unroll 16
  for (int column = 0; column < S::kLanes; ++column) store(column, square[column]);
}

}  // namespace rapt::cpu
