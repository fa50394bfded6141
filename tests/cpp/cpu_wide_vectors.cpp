// The portable vectors at AVX-512's width and with its blocking, so that any machine can test it.
#include "cpu/kernels/attend.hpp"
#include "cpu/simd/portable.hpp"

namespace rapt::testing {

using LikeAvx512 = cpu::Portable<64, 32>;
extern const cpu::Routines kWideFloat = cpu::make_routines<cpu::Simd<LikeAvx512, float>>();
extern const cpu::Routines kWidePairs = cpu::make_routines<cpu::Simd<LikeAvx512, float, true>>();

}  // namespace rapt::testing
