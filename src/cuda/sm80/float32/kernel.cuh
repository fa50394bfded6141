// float32 on the tensor cores. See docs/kernels/float32.md.
#pragma once

#include "cuda/sm80/float32/launch.hpp"
#include "cuda/sm80/float32/mainloop.cuh"
#include "cuda/sm80/float32/scheduler.cuh"

namespace rapt::cuda::float32 {

template <class Config>
inline constexpr int kResidentCtas = 32 * Config::kResidentWarps / Config::kMostThreads;

template <class Config>
__global__ __launch_bounds__(Config::kMostThreads, kResidentCtas<Config>) void attend(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  for_each_work_tile<Config::kKeys, Config::kServesLists>(
      arguments, [&](const core::WorkTile& work, const Reach& reach) {
        Mainloop<Config>(arguments, work, reach, memory).run();
      });
}

template <class Matmuls, int Columns, int RowWarps, int Keys, int ResidentWarps>
constexpr Variant variant(float step_cost = 1) {
  using C = Config<Matmuls, Columns, RowWarps, Keys, ResidentWarps>;
  return {.columns = Columns,
          .rows = 16 * RowWarps,
          .keys = Keys,
          .warps = RowWarps,
          .resident_warps = ResidentWarps,
          .most_slices = C::kMostSlices,
          .serves_lists = C::kServesLists,
          .is_direct = false,
          .step_cost = step_cost,
          .shared_bytes = C::shared_bytes,
          .launch = launch_kernel<attend<C>, Arguments>};
}

}  // namespace rapt::cuda::float32
