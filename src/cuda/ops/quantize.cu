// Converting to and from 8 bits: each step is a launch, and a thread does one unit at a time.
#include "cuda/ops/quantize.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMostCtas = 1 << 14;

template <class Task>
struct Arguments {
  Task task;
  int64_t units;
};

template <class Step, class Task>
__global__ void __launch_bounds__(kThreads)
    step_kernel(const __grid_constant__ Arguments<Task> arguments) {
  ptx::pdl_trigger_and_wait();
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t unit = first; unit < arguments.units; unit += threads)
    Step::run(arguments.task, unit);
}

template <class Step, class Task>
void run_step(const Task& task, int64_t units, const core::Launch& launch) {
  if (units == 0) return;
  const DeviceGuard guard(launch.device.index);
  const int64_t ctas = core::lesser(core::ceil_div<int64_t>(units, kThreads), kMostCtas);
  launch_kernel<step_kernel<Step, Task>>({ctas, kThreads}, Arguments<Task>{task, units}, launch);
}

}  // namespace

void convert(const core::Conversion& conversion, const core::Launch& launch) {
  core::convert_in_steps(conversion, [&](auto step, int64_t units) {
    run_step<decltype(step)>(conversion, units, launch);
  });
}

void move_tiled_scales(const core::ScaleTiles& tiles, const core::Launch& launch) {
  run_step<core::MoveTiledScale>(tiles, tiles.bytes(), launch);
}

}  // namespace rapt::cuda
