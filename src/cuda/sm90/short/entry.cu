// The table entry of the short kernel on wgmma.
#include "cuda/sm80/short/launch.cuh"
#include "cuda/sm90/short/matmuls.cuh"

namespace rapt::cuda {

extern constexpr core::Implementation sm90_short_kernel =
    shorts::implementation<shorts::WarpgroupMatmuls>(shorts::suits_warpgroups);

}  // namespace rapt::cuda
