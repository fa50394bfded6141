// The staged decode's kernels for 8-bit inputs.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_staged.cuh"

namespace rapt::cuda::decode {

template <class V>
using StagedCall = Call<StagedMainloop<V>>;

const Launcher staged_8_bit = kLauncher<StagedCall, QuantizedVariants>;

}  // namespace rapt::cuda::decode
