// NEON, which every 64-bit Arm CPU has.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

struct Neon {
  static constexpr int kBytes = 16;
  static constexpr int kRegisters = 32;
  using Floats = Vector<float, 4>;
  using Doubles = Vector<double, 2>;
  using Bits = Vector<uint32_t, 4>;
  using Bits16 = Vector<uint16_t, 8>;

  RAPT_SHARED static Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  RAPT_SHARED static Doubles mul_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
  RAPT_SHARED static Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
  RAPT_SHARED static Doubles max(Doubles a, Doubles b) { return vmaxq_f64(a, b); }

  RAPT_SHARED static Floats load_bf16(const void* from) {
    return vreinterpretq_f32_u32(vshll_n_u16(read<uint16x4_t>(from), 16));
  }

  RAPT_SHARED static Floats load_f16(const void* from) {
    return vcvt_f32_f16(read<float16x4_t>(from));
  }

  RAPT_SHARED static Bits16 load_signed_bytes(const void* from) {
    return vreinterpretq_u16_s16(vmovl_s8(read<int8x8_t>(from)));
  }

  RAPT_SHARED static Bits load_bytes(const void* from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(from)))));
  }

  RAPT_SHARED static void store_f16(void* to, Floats value) { write(to, vcvt_f16_f32(value)); }
};

}  // namespace rapt::cpu
