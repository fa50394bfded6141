// The cuDNN kernel's table entry in a build without CUDA, or without cuDNN's headers.
#include "cuda/cudnn/entry.hpp"

namespace rapt::cuda::cudnn {

constinit const core::Kernel kernel{
    "cudnn",
    core::DeviceKind::cuda,
    [](const core::Device&) { return false; },
    [](const core::Problem&, const core::Device&) {
      return core::Verdict::cannot(
          "this build lacks it: the headers of cuDNN or its frontend were not found");
    },
    nullptr,
    nullptr};

size_t plans_built() { return 0; }

}  // namespace rapt::cuda::cudnn
