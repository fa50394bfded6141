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

// Before: writes each sequence's told_lengths, and the scalars of FP8 inputs, into the scratch.
void launch_setup(const Pass& pass, const core::Launch& launch);

// After: zeroes rows that see no key, dequantises an 8-bit result, recomputes the rows that cuDNN
// may have spoilt, and stores the LSE.
void launch_finish(const Pass& pass, const core::Launch& launch);

}  // namespace rapt::cuda::cudnn
