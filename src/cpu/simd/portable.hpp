// Vectors for any CPU. Tests also build this as wide as the other instruction sets.
#pragma once

#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

template <int kVectorBytes, int kVectorRegisters>
struct Portable {
  static constexpr int kBytes = kVectorBytes;
  static constexpr int kRegisters = kVectorRegisters;
  static constexpr int kLanes = kBytes / 4;
  using Floats = Vector<float, kLanes>;
  using FewFloats = Vector<float, kLanes / 2>;
  using Bits = Vector<uint32_t, kLanes>;
  using Bits16 = Vector<uint16_t, 2 * kLanes>;

  template <class Vec>
  RAPT_SHARED static Vec mul_add(Vec a, Vec b, Vec c) {
    return a * b + c;
  }

  template <class Vec>
  RAPT_SHARED static Vec max(Vec a, Vec b) {
    return a > b ? a : b;
  }

  RAPT_SHARED static Floats dot_pairs(Floats a, Floats b, Floats sum) {
    sum += floats(bits(a) & 0xFFFF0000) * floats(bits(b) & 0xFFFF0000);
    return sum + floats(bits(a) << 16) * floats(bits(b) << 16);
  }

  RAPT_SHARED static FewFloats dot_pairs(FewFloats a, FewFloats b, FewFloats sum) {
    return Portable<kBytes / 2, kRegisters>::dot_pairs(a, b, sum);
  }

  RAPT_SHARED static Floats whole_of(FewFloats low) {
    Floats whole{};
    write(&whole, low);
    return whole;
  }

  RAPT_SHARED static Floats load_pairs(const void* low, const void* high) {
    return floats(load_halves(low) | load_halves(high) << 16);
  }

  RAPT_SHARED static Floats load_bf16(const void* from) { return floats(load_halves(from) << 16); }

  RAPT_SHARED static Floats load_f16(const void* from) {
    const Bits halves = load_halves(from);
    // Moved to float32's fields, a finite value is 2^112 times too small, subnormal or not.
    const Floats magnitude = floats((halves & 0x7FFF) << 13) * 0x1p112F;
    const Bits top_exponent = magnitude >= 0x1p16F ? Bits{} + 0x7F800000 : Bits{};
    return floats(bits(magnitude) | top_exponent | (halves & 0x8000) << 16);
  }

  RAPT_SHARED static Bits16 load_signed_bytes(const void* from) {
    return __builtin_convertvector(read<Vector<int8_t, 2 * kLanes>>(from), Bits16);
  }

  RAPT_SHARED static Bits load_bytes(const void* from) {
    return __builtin_convertvector(read<Vector<uint8_t, kLanes>>(from), Bits);
  }

  RAPT_SHARED static void store_f16(void* to, Floats value) {
    for (int lane = 0; lane < kLanes; ++lane)
      write(static_cast<uint16_t*>(to) + lane, core::round_to_f16(value[lane]));
  }

 private:
  RAPT_SHARED static Bits bits(Floats value) { return __builtin_bit_cast(Bits, value); }
  RAPT_SHARED static Floats floats(Bits value) { return __builtin_bit_cast(Floats, value); }
  RAPT_SHARED static Bits load_halves(const void* from) {
    return __builtin_convertvector(read<Vector<uint16_t, kLanes>>(from), Bits);
  }
};

}  // namespace rapt::cpu
