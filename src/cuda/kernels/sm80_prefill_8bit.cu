// The mma.sync prefill's kernels for 8-bit inputs.
#include "cuda/kernels/sm80_prefill_call.cuh"

namespace rapt::cuda::sm80 {

const Launcher for_8_bit_inputs = kLauncher<Call, WideningVariants>;

}  // namespace rapt::cuda::sm80
