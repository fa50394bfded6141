// The table entry of the block-scaled prefill in a build with neither SM120 nor Hopper.
#include "cuda/backend.hpp"

namespace rapt::cuda {

const core::Kernel sm120_prefill{"sm120_prefill",
                                 core::DeviceKind::cuda,
                                 [](const core::Device&) { return false; },
                                 [](const core::Problem&, const core::Device&) {
                                   return core::Verdict::cannot("this build has no sm_120a code");
                                 },
                                 nullptr,
                                 nullptr};

}  // namespace rapt::cuda
