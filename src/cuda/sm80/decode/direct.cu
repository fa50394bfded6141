// The direct decode's kernels.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_direct.cuh"

namespace rapt::cuda::decode {

template <class V>
using DirectCall = Call<DirectMainloop<V>>;

const Launcher direct = kLauncher<DirectCall, DirectVariants>;

}  // namespace rapt::cuda::decode
