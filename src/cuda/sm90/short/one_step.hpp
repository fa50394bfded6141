// sm90_short's second main loop, for dense batches whose keys make one step. See
// docs/kernels/short.md.
#pragma once

#include "core/kernel.hpp"

namespace rapt::cuda::shorts {

void launch_one_step(const core::Problem& problem, const core::Launch& launch);

}  // namespace rapt::cuda::shorts
