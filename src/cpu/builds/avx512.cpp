#include "cpu/simd/avx512.hpp"

#include "cpu/kernels/attend.hpp"

namespace rapt::cpu {

constinit const Routines kAvx512Float = make_routines<Simd<Avx512, float>>();
constinit const Routines kAvx512Double = make_routines<Simd<Avx512, double>>();

}  // namespace rapt::cpu
