#include "cpu/simd/neon.hpp"

#include "cpu/kernels/attend.hpp"

namespace rapt::cpu {

constinit const Routines kNeonFloat = make_routines<Simd<Neon, float>>();
constinit const Routines kNeonDouble = make_routines<Simd<Neon, double>>();

}  // namespace rapt::cpu
