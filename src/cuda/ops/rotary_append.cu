// Rotating and appending new tokens: a thread takes one run of one head, so that a decode step
// waits for memory only twice, for its length and then for its elements.
#include "cuda/ops/append.hpp"
#include "cuda/ops/packed_rows.cuh"
#include "cuda/ops/packets.cuh"
#include "cuda/ops/steps.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

using core::Element;

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

template <Element kElement, int kWidth, class Step>
__global__ void __launch_bounds__(kThreads, 10)
    rotary_append_kernel(const __grid_constant__ Step step) {
  ptx::pdl_trigger_and_wait();
  const bool sorted = step.batch_of_sums() == 0 ||
                      __syncthreads_and(core::sums_are_sound(step, thread_in_cta())) != 0;
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  const int32_t head_runs = step.widest_dim() / kWidth;
  const int64_t row_runs = step.heads() * head_runs;
  for (int64_t run = first; run < step.rows() * row_runs; run += threads) {
    const int64_t place = run % row_runs;
    const core::HeadMove move = core::find_head(step, run / row_runs, place / head_runs, sorted);
    const int32_t column = static_cast<int32_t>(place % head_runs) * kWidth;
    if (column < move.dim()) core::move_run<kElement, kWidth>(step.rotary, move, column);
  }
  // From the far end of the grid, which has a warp to spare for each sequence.
  const core::ThreadSlice lane{static_cast<int32_t>(lane_id()), 32};
  for (int64_t warp = (threads - 1 - first) / 32; warp < step.stated(); warp += threads / 32) {
    const auto index = static_cast<int32_t>(warp);
    const bool legal = __all_sync(kWholeWarp, core::is_legal(step, index, sorted, lane)) != 0;
    if (lane.index == 0) core::state(step, index, sorted, legal);
  }
}

bool in_packets(const core::MovedHeads& step) {
  const core::Rotary& rotary = step.rotary;
  bool whole = rotary.pairs == 0 || (has_whole_packets(rotary.cos, rotary.pairs) &&
                                     has_whole_packets(rotary.sin, rotary.pairs));
  for (const core::Transfer* transfer : {&step.q, &step.k, &step.v})
    whole = whole && has_whole_packets(transfer->from, transfer->dim) &&
            has_whole_packets(transfer->to, transfer->dim);
  return whole;
}

template <Element kElement, int kWidth, class Step>
void launch_runs(const Step& step, const core::Launch& launch) {
  const int64_t runs = step.rows() * step.heads() * (step.widest_dim() / kWidth);
  const int64_t ctas =
      core::ceil_div<int64_t>(runs, kThreads) + core::ceil_div(step.stated(), kWarps);
  launch_kernel<rotary_append_kernel<kElement, kWidth, Step>>(
      {core::clamp<int64_t>(ctas, 1, most_append_ctas(step.batch_of_sums())), kThreads}, step,
      launch);
}

template <Element kElement, class Step>
void launch_typed(const Step& step, const core::Launch& launch) {
  constexpr int kPacketWidth = kPacketBytes / core::bytes_of(kElement);
  if (in_packets(step)) return launch_runs<kElement, kPacketWidth>(step, launch);
  launch_runs<kElement, 1>(step, launch);
}

template <class Step>
void run_step(const Step& step, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  if (step.has_mixed_elements()) return launch_runs<core::kMixedElements, 1>(step, launch);
  switch (step.k.to.element) {
    case Element::f64: return launch_typed<Element::f64>(step, launch);
    case Element::f32: return launch_typed<Element::f32>(step, launch);
    case Element::f16: return launch_typed<Element::f16>(step, launch);
    default: return launch_typed<Element::bf16>(step, launch);
  }
}

}  // namespace

void rotate_and_append(const core::RotaryAppend& step, const core::Launch& launch) {
  run_step(step, launch);
}

void append_to_pages(const core::PagedAppend& step, const core::Launch& launch) {
  run_step(step, launch);
}

void step_cache(const core::CacheStep& step, const core::Launch& launch) { run_step(step, launch); }

}  // namespace rapt::cuda
