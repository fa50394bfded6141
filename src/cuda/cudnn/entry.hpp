// What the rest of the library sees of the cuDNN kernel. Plain C++: it needs no CUDA header.
#pragma once

#include "core/kernel.hpp"

namespace rapt::cuda::cudnn {

// Its judge also says why it is not available, and compiles a plan for a shape that it takes.
extern const core::Kernel kernel;

// How many plans this process has tried to build.
size_t plans_built();

}  // namespace rapt::cuda::cudnn
