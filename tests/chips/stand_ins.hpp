// What takes the place of the CUDA runtime and of cuDNN.
#pragma once

#include <optional>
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

struct Faults {
  std::optional<size_t> launch;  // the number of the one that fails, as launches() counts
  bool plan_memory = false;
  bool plan_run = false;
};

Faults& faults();

// A cuDNN that builds every plan it is asked for, unless it is given a fault.
cuda::cudnn::Library& cudnn();

}  // namespace rapt::chips
