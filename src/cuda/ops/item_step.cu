// Steps that are made of independent items: a warp takes one at a time.
#include "cuda/ops/packets.cuh"
#include "cuda/ops/steps.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;
constexpr int64_t kMostCtas = 1 << 16;
constexpr int64_t kCtasInWave = 4;  // on each multiprocessor

// Such a step knows at its start whether it has work, and mostly has none.
template <class Step>
concept MayBeIdle = requires(const Step& step) {
  step.is_idle();
};

template <core::Element kElement, int kWidth, class Step>
__global__ void __launch_bounds__(kThreads) item_kernel(const __grid_constant__ Step step) {
  ptx::pdl_trigger();
  if constexpr (MayBeIdle<Step>) {
    // The next kernel waits for this one alone, so one CTA stays.
    if (step.is_idle()) return blockIdx.x == 0 ? ptx::pdl_wait() : void();
  }
  ptx::pdl_wait();
  const core::ThreadSlice lane{static_cast<int32_t>(lane_id()), 32};
  for (int64_t item = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; item < step.items();
       item += int64_t{gridDim.x} * kWarps)
    step.template run<kElement, kWidth>(item, lane);
}

struct Warps {
  static constexpr int run_width(core::Element element) {
    return kPacketBytes / core::bytes_of(element);
  }

  static bool has_whole_runs(const core::View& view, int32_t dim) {
    return has_whole_packets(view, dim);
  }

  template <core::Element kElement, int kWidth, class Step>
  static void run(const Step& step, const core::Launch& launch) {
    const int64_t most = MayBeIdle<Step> ? kCtasInWave * launch.device.multiprocessors : kMostCtas;
    const int64_t ctas = core::lesser(core::ceil_div<int64_t>(step.items(), kWarps), most);
    launch_kernel<item_kernel<kElement, kWidth, Step>>({ctas, kThreads}, step, launch);
  }
};

}  // namespace

void run_items(const core::ItemStep& step, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  core::run_on<Warps>(step, launch);
}

}  // namespace rapt::cuda
