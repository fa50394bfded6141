// The table entry of the short kernel on mma.sync.
#include "cuda/sm80/short/launch.cuh"
#include "cuda/sm80/short/matmuls.cuh"

namespace rapt::cuda {

extern constexpr core::Implementation sm80_short_kernel =
    shorts::implementation<shorts::WarpMatmuls>(shorts::suits_warps);

}  // namespace rapt::cuda
