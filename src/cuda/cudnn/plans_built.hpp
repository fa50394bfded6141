// How many plans this process has tried to build. A build without cuDNN has this too.
#pragma once

#include <atomic>
#include <cstddef>

namespace rapt::cuda::cudnn {

inline std::atomic<size_t> plans_built{0};

}  // namespace rapt::cuda::cudnn
