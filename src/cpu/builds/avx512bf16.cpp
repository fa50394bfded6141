#include "cpu/kernels/attend.hpp"
#include "cpu/simd/avx512.hpp"

namespace rapt::cpu {

constinit const Routines kAvx512Pairs = make_routines<Simd<Avx512Bf16, float, true>>();

}  // namespace rapt::cpu
