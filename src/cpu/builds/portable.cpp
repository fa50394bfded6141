#include "cpu/simd/portable.hpp"

#include "cpu/kernels/attend.hpp"

namespace rapt::cpu {

constinit const Routines kPortableFloat = make_routines<Simd<Portable<16, 16>, float>>();
constinit const Routines kPortableDouble = make_routines<Simd<Portable<16, 16>, double>>();

}  // namespace rapt::cpu
