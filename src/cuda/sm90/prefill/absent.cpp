// The Hopper prefill's table entry in a build without sm_90a.
#include "cuda/backend.hpp"

namespace rapt::cuda {

constexpr const char* kReason = "this build has no sm_90a code";
const core::Kernel sm90_prefill = core::absent_kernel<kReason>("sm90_prefill");

}  // namespace rapt::cuda
