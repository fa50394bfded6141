// Copies between strided tensors: a thread moves one packet, or converts one element, at a time.
#include "cuda/ops/packets.cuh"
#include "cuda/ops/steps.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostCtas = 1 << 14;

struct Arguments {
  core::Copies copies;
  int32_t widths[core::Copies::kMost];  // the elements that a thread takes at a time
};

RAPT_DEVICE void copy_packet(const core::Copy& copy, const core::CopiedRow& row, int64_t column) {
  const int32_t bytes = core::bytes_of(copy.to.element);
  uint4 packet{};
  if (copy.source != core::Copy::Source::zeros)
    packet = *reinterpret_cast<const uint4*>(static_cast<const char*>(copy.from.data) +
                                             (row.from + column) * bytes);
  *reinterpret_cast<uint4*>(static_cast<char*>(copy.to.data) + (row.to + column) * bytes) = packet;
}

__global__ void __launch_bounds__(kThreads)
    copy_kernel(const __grid_constant__ Arguments arguments) {
  ptx::pdl_trigger_and_wait();
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int32_t index = 0; index < arguments.copies.count; ++index) {
    const core::Copy& copy = arguments.copies.each[index];
    const int32_t width = arguments.widths[index];
    const int64_t row_units = copy.dim / width;
    for (int64_t unit = first; unit < copy.rows() * row_units; unit += threads) {
      const core::CopiedRow row = core::find_row(copy, unit / row_units);
      const int64_t column = unit % row_units * width;
      if (!row.valid) continue;
      if (width > 1) {
        copy_packet(copy, row, column);
      } else {
        core::convert_element(copy, row, column);
      }
    }
  }
}

bool in_packets(const core::Copy& copy) {
  const auto dim = static_cast<int32_t>(copy.dim);
  return has_whole_packets(copy.to, dim) &&
         (copy.source == core::Copy::Source::zeros ||
          (copy.same_type() && has_whole_packets(copy.from, dim)));
}

}  // namespace

void copy(const core::Copies& copies, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  Arguments arguments{copies, {}};
  int64_t units = 0;
  for (int32_t index = 0; index < copies.count; ++index) {
    const core::Copy& each = copies.each[index];
    const int32_t width = in_packets(each) ? kPacketBytes / core::bytes_of(each.to.element) : 1;
    arguments.widths[index] = width;
    units = core::greater(units, each.rows() * (each.dim / width));
  }
  const int64_t ctas = core::lesser(core::ceil_div<int64_t>(units, kThreads), kMostCtas);
  launch_kernel<copy_kernel>({ctas, kThreads}, arguments, launch);
}

}  // namespace rapt::cuda
