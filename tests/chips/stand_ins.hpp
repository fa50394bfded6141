// What takes the place of the CUDA runtime and of cuDNN.
#pragma once

#include <string>
#include <vector>

#include "cuda/cudnn/library.hpp"

namespace rapt::chips {

struct RecordedLaunch {
  std::string kernel;  // mangled
  int threads = 0;
  int shared_bytes = 0;
};

std::vector<RecordedLaunch>& launches();

// A cuDNN that builds every plan it is asked for, unless it is given a fault.
cuda::cudnn::Library& cudnn();

}  // namespace rapt::chips
