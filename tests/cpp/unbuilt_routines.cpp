// What the kernel table and the tests point to, in place of routines that a sanitized build lacks.
#include "cpu/routines.hpp"

namespace rapt::cpu {

[[gnu::weak]] extern const Routines kAvx2Float{};
[[gnu::weak]] extern const Routines kAvx2Double{};
[[gnu::weak]] extern const Routines kAvx512Float{};
[[gnu::weak]] extern const Routines kAvx512Double{};
[[gnu::weak]] extern const Routines kAvx512Pairs{};

}  // namespace rapt::cpu

namespace rapt::testing {

[[gnu::weak]] extern const cpu::Routines kWideFloat{};
[[gnu::weak]] extern const cpu::Routines kWidePairs{};

}  // namespace rapt::testing
