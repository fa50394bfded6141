// The table entry of the short kernel on wgmma.
#include "cuda/sm80/short/launch.cuh"
#include "cuda/sm90/short/matmuls.cuh"
#include "cuda/sm90/short/one_step.hpp"

namespace rapt::cuda {
namespace {

void launch_either(const core::Problem& problem, const core::Launch& launch) {
  if (shorts::takes_one_step(problem)) return shorts::launch_one_step(problem, launch);
  shorts::launch_any<shorts::WarpgroupMatmuls>(problem, launch);
}

}  // namespace

extern constexpr core::Implementation sm90_short_kernel =
    shorts::implementation(shorts::can_read_chunks, shorts::suits_warpgroups, launch_either);

}  // namespace rapt::cuda
