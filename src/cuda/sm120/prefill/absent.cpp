// The table entry of the block-scaled prefill in a build with neither SM120 nor Hopper.
#include "cuda/backend.hpp"

namespace rapt::cuda {

constexpr const char* kReason = "this build has no sm_120a code";
const core::Kernel sm120_prefill = core::absent_kernel<kReason>("sm120_prefill");

}  // namespace rapt::cuda
