// The Hopper prefill's table entry in a build without sm_90a.
#include "cuda/backend.hpp"

namespace rapt::cuda {

const core::Kernel sm90_prefill{"sm90_prefill",
                                core::DeviceKind::cuda,
                                [](const core::Device&) { return false; },
                                [](const core::Problem&, const core::Device&) {
                                  return core::Verdict::cannot("this build has no sm_90a code");
                                },
                                nullptr,
                                nullptr};

}  // namespace rapt::cuda
