// Our two kernels round cuDNN's, which make its results keep our promises.
#pragma once

#include "core/kernel.hpp"
#include "cuda/cudnn/plan.hpp"

namespace rapt::cuda::cudnn {

struct Pass {
  core::Problem problem;
  Scratch scratch;
  Diagonal diagonal = Diagonal::none;
};

// Before: writes each sequence's told_lengths into the scratch.
void launch_lengths(const Pass& pass, const core::Launch& launch);

// After: zeroes rows that see no key, recomputes those that cuDNN may have spoilt, stores the LSE.
void launch_finish(const Pass& pass, const core::Launch& launch);

}  // namespace rapt::cuda::cudnn
