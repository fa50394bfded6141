// The staged decode's kernels for 8-bit inputs.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_staged.cuh"

namespace rapt::cuda::decode {

// Few calls are left to these kernels, so 192/128 is padded to 256.
template <class V, int Dim = (V::kQkDim > 128 ? 256 : V::kQkDim)>
using Padded = Variant<V::kElement, true, Dim, Dim, V::kInputPath>;

template <class V>
using StagedCall = Call<StagedMainloop<Padded<V>>>;

const Launcher staged_8_bit = kLauncher<StagedCall, QuantizedVariants>;

}  // namespace rapt::cuda::decode
