// The one-range decode's kernels.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_bytes.cuh"
#include "cuda/sm80/decode/mainloop_direct.cuh"
#include "cuda/sm80/decode/one_range.cuh"
#include "cuda/sm80/decode/one_range_call.hpp"

namespace rapt::cuda::decode {
namespace {

template <class Mainloop>
void launch_with(const OneRangePlan& plan, const core::Launch& launch) {
  constexpr int kCtaWarps = Mainloop::kKeys / 16;
  constexpr int kBytes =
      core::greater(Mainloop::kStageBytes, kReductionBytes<Mainloop::V::kVDim, kCtaWarps>);
  launch_kernel<sm80_decode_one_range<Mainloop>>({plan.grid.ctas(), 32 * kCtaWarps, kBytes},
                                                 OneRangeJob{plan.prepared.job, plan.grid}, launch);
}

void launch_one_range(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const OneRangePlan plan(problem, launch.device, launch.workspace);
  const int warps = plan.grid.warps;
  if (plan.is_plain()) return launch_plain(plan, launch);
  if (core::has_quantized_input(problem))
    return with_byte_variant<128>(problem, [&]<int Dim, bool BlockScaled> {
      warps == 4 ? launch_with<ByteMainloop<Dim, BlockScaled, 4>>(plan, launch)
                 : launch_with<ByteMainloop<Dim, BlockScaled, 8>>(plan, launch);
    });
  DirectVariants::with(problem, [&]<class V>(V) {
    if (warps == 1) return launch_with<DirectMainloop<V, 1>>(plan, launch);
    warps == 4 ? launch_with<DirectMainloop<V, 4>>(plan, launch)
               : launch_with<DirectMainloop<V, 8>>(plan, launch);
  });
}

size_t workspace_bytes(const core::Problem& problem, const core::Device& device) {
  return OneRangePlan(problem, device, nullptr).prepared.arena.used();
}

}  // namespace

const Launcher one_range{workspace_bytes, launch_one_range};

}  // namespace rapt::cuda::decode
