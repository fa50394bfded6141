// Decode's kernels for 8-bit inputs.
#include "cuda/kernels/sm80_decode_call.cuh"

namespace rapt::cuda::decode {

const Launcher for_8_bit_inputs = kLauncher<Call, WideningVariants>;

}  // namespace rapt::cuda::decode
