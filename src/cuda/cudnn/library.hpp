// Loading cuDNN.
#pragma once

#include <string>

namespace rapt::cuda::cudnn {

struct Library {
  void* handle = nullptr;
  size_t version = 0;
  std::string fault;  // why it cannot be used; empty if it can
};

// Loads it at the first call, and remembers the outcome.
const Library& library();

}  // namespace rapt::cuda::cudnn
