#include "cpu/ops/quantize.hpp"

#include "cpu/ops/rows.hpp"

namespace rapt::cpu {
namespace {

template <class Step, class Task>
void run_step(const Task& task, int64_t units, const core::Launch& launch) {
  constexpr int64_t kUnitBytes = 128;  // about what a unit reads, which sizes a thread's tasks
  if (units == 0) return;
  for_each_row(launch.threads, units, kUnitBytes, [&](int64_t unit) { Step::run(task, unit); });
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

}  // namespace rapt::cpu
