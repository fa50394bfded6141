// The cuDNN kernel's table entry in a build without CUDA, or without cuDNN's headers.
#include "cuda/cudnn/entry.hpp"

namespace rapt::cuda::cudnn {

constexpr const char* kReason =
    "this build lacks it: the headers of cuDNN or its frontend were not found";
constinit const core::Kernel kernel = core::absent_kernel<kReason>("cudnn");

size_t plans_built() { return 0; }

}  // namespace rapt::cuda::cudnn
