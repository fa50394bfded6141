// wgmma for 16 and 32 columns.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace rapt::cuda::ptx {

// clang-format off
#define RAPT_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define RAPT_NAMES_16 RAPT_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define RAPT_ACCUM_8 RAPT_EIGHT(0)
#define RAPT_ACCUM_16 RAPT_ACCUM_8, RAPT_EIGHT(8)

RAPT_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
RAPT_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
// clang-format on

}  // namespace rapt::cuda::ptx
