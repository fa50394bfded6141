// The table entry of the short kernel on mma.sync.
#include "cuda/sm80/short/launch.cuh"
#include "cuda/sm80/short/matmuls.cuh"

namespace rapt::cuda {

extern constexpr core::Implementation sm80_short_kernel = shorts::implementation(
    shorts::can_read_any_rows, shorts::suits_warps, shorts::launch_any<shorts::WarpMatmuls>);

}  // namespace rapt::cuda
