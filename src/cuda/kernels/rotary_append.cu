// Rotating and appending new tokens: a thread takes one run of one head, so that a decode step
// waits for memory only twice, for its length and then for its elements.
#include "cuda/host/runtime.hpp"
#include "cuda/kernels/packets.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/steps.hpp"

namespace rapt::cuda {
namespace {

using core::Element;

constexpr int kThreads = 128;
constexpr int64_t kMaxBlocks = 1 << 16;

template <Element kElement, int kWidth>
__global__ void __launch_bounds__(kThreads)
    rotary_append_kernel(const __grid_constant__ core::RotaryAppend step) {
  ptx::await_earlier_kernels();
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  const int32_t head_runs = step.k.dim / kWidth;
  const int64_t row_runs = step.heads() * head_runs;
  for (int64_t run = first; run < step.rows() * row_runs; run += threads) {
    const core::NewToken token = core::find_new_token(step, run / row_runs);
    if (!token.valid) continue;
    const int64_t place = run % row_runs;
    core::move_run<kElement, kWidth>(step.rotary, token.position,
                                     core::find_head(step, token, place / head_runs),
                                     static_cast<int32_t>(place % head_runs) * kWidth);
  }
  // From the far end of the grid, which has threads to spare for this.
  for (int64_t index = threads - 1 - first; index < core::greater(step.batch, step.sink_count);
       index += threads)
    core::state_lengths_and_sinks(step, static_cast<int32_t>(index));
}

bool in_packets(const core::RotaryAppend& step) {
  const core::Rotary& rotary = step.rotary;
  bool whole = rotary.pairs == 0 || (has_whole_packets(rotary.cos, rotary.pairs) &&
                                     has_whole_packets(rotary.sin, rotary.pairs));
  for (const core::Transfer* transfer : {&step.q, &step.k, &step.v})
    whole = whole && has_whole_packets(transfer->from, transfer->dim) &&
            has_whole_packets(transfer->to, transfer->dim);
  return whole;
}

template <Element kElement, int kWidth>
void launch_runs(const core::RotaryAppend& step, const core::Launch& launch) {
  const int64_t runs = step.rows() * step.heads() * (step.k.dim / kWidth);
  const int64_t blocks = core::ceil_div<int64_t>(runs, kThreads) +
                         core::ceil_div(core::greater(step.batch, step.sink_count), kThreads);
  launch_kernel<rotary_append_kernel<kElement, kWidth>>(
      {core::lesser(blocks, kMaxBlocks), kThreads}, step, launch);
}

template <Element kElement>
void launch_typed(const core::RotaryAppend& step, const core::Launch& launch) {
  constexpr int kPacketWidth = kPacketBytes / core::bytes_of(kElement);
  if (in_packets(step)) return launch_runs<kElement, kPacketWidth>(step, launch);
  launch_runs<kElement, 1>(step, launch);
}

}  // namespace

void rotate_and_append(const core::RotaryAppend& step, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  switch (step.k.to.element) {
    case Element::f64: return launch_typed<Element::f64>(step, launch);
    case Element::f32: return launch_typed<Element::f32>(step, launch);
    case Element::f16: return launch_typed<Element::f16>(step, launch);
    default: return launch_typed<Element::bf16>(step, launch);
  }
}

}  // namespace rapt::cuda
