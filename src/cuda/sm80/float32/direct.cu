// The kernel and the variants of the direct main loop.
#include "cuda/sm80/float32/direct_mainloop.cuh"
#include "cuda/sm80/float32/launch.hpp"
#include "cuda/sm80/float32/scheduler.cuh"

namespace rapt::cuda::float32 {
namespace {

template <class Mainloop, int ResidentCtas>
__global__ __launch_bounds__(32 * Mainloop::kWarps, ResidentCtas) void attend_directly(
    const __grid_constant__ Arguments arguments) {
  for_each_work_tile<Mainloop::kKeys, false>(arguments,
                                             [&](const core::WorkTile& work, const Reach& reach) {
                                               Mainloop(arguments, work, reach).run();
                                             });
}

template <int Columns, int Rows, int Warps, int ResidentWarps>
constexpr Variant variant() {
  using Mainloop = DirectMainloop<Columns, Rows, Warps>;
  return {.columns = Columns,
          .rows = Rows,
          .keys = Mainloop::kKeys,
          .warps = Warps,
          .resident_warps = ResidentWarps,
          .most_slices = 1,
          .serves_lists = false,
          .is_direct = true,
          .step_cost = 0.25F,
          .shared_bytes = [](int /*slices*/) { return 0; },
          .launch = launch_kernel<attend_directly<Mainloop, ResidentWarps / Warps>, Arguments>};
}

// Columns, rows, warps and resident warps.
constexpr std::array kVariants{variant<32, 4, 1, 12>(),  variant<32, 4, 4, 12>(),
                               variant<64, 4, 1, 12>(),  variant<64, 4, 4, 12>(),
                               variant<64, 8, 4, 8>(),   variant<128, 4, 1, 12>(),
                               variant<128, 4, 4, 12>(), variant<128, 8, 4, 8>(),
                               variant<256, 4, 1, 8>(),  variant<256, 4, 4, 8>()};

}  // namespace

Variants direct_variants() { return kVariants; }

}  // namespace rapt::cuda::float32
