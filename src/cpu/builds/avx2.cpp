#include "cpu/simd/avx2.hpp"

#include "cpu/kernels/attend.hpp"

namespace rapt::cpu {

constinit const Routines kAvx2Float = make_routines<Simd<Avx2, float>>();
constinit const Routines kAvx2Double = make_routines<Simd<Avx2, double>>();

}  // namespace rapt::cpu
