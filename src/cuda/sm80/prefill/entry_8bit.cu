// The mma.sync prefill's kernels for 8-bit inputs.
#include "cuda/sm80/prefill/launch.cuh"

namespace rapt::cuda::sm80 {

const Launcher for_8_bit_inputs = kLauncher<Call, QuantizedVariants>;

}  // namespace rapt::cuda::sm80
