// Appending to a cache: a CTA copies or quantises one token at a time, for all its heads.
#include "cuda/ops/append.hpp"
#include "cuda/ops/packed_rows.cuh"
#include "cuda/ops/packets.cuh"
#include "cuda/ops/warp_lanes.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 128;

struct Arguments {
  core::Append append;
  bool k_in_packets;
  bool v_in_packets;
};

// A Unit is one element, or a packet of neighbouring ones.
template <class Unit>
RAPT_DEVICE void copy_units(const core::CacheTransfer& transfer, const core::Move& move,
                            int32_t heads, int32_t element_bytes) {
  const int32_t width = static_cast<int32_t>(sizeof(Unit)) / element_bytes;
  const int32_t row_units = transfer.dim / width;
  for (int64_t unit = threadIdx.x; unit < int64_t{heads} * row_units; unit += kThreads) {
    const auto head = static_cast<int32_t>(unit / row_units);
    const int64_t column = unit % row_units * width;
    const int64_t from =
        core::key_offset(transfer.from, move.from, head) + column * transfer.from.dim_stride;
    const int64_t to =
        core::key_offset(transfer.to, move.to, head) + column * transfer.to.dim_stride;
    *reinterpret_cast<Unit*>(static_cast<char*>(transfer.to.data) + to * element_bytes) =
        *reinterpret_cast<const Unit*>(static_cast<const char*>(transfer.from.data) +
                                       from * element_bytes);
  }
}

template <class Lanes>
RAPT_DEVICE void quantize_token(const core::CacheTransfer& transfer, const core::Move& move,
                                int32_t heads) {
  for (int64_t unit = threadIdx.x / Lanes::kLanes; unit < int64_t{heads} * transfer.row_blocks();
       unit += kThreads / Lanes::kLanes)
    core::append_block<Lanes>(transfer, move, unit);
}

template <bool Quantizes>
RAPT_DEVICE void copy_token(const core::CacheTransfer& transfer, const core::Move& move,
                            int32_t heads, bool in_packets) {
  const int32_t bytes = core::bytes_of(transfer.to.element);
  if (Quantizes && core::is_quantized(transfer.to)) {
    // A token has few long blocks, which one thread each would take many microseconds over.
    core::block_length(transfer.to) > WarpLanes::kLanes
        ? quantize_token<WarpLanes>(transfer, move, heads)
        : quantize_token<core::OneLane>(transfer, move, heads);
  } else if (in_packets) {
    copy_units<uint4>(transfer, move, heads, bytes);
  } else if (bytes == 8) {
    copy_units<uint64_t>(transfer, move, heads, 8);
  } else if (bytes == 4) {
    copy_units<uint32_t>(transfer, move, heads, 4);
  } else {
    copy_units<uint16_t>(transfer, move, heads, 2);
  }
}

// Quantising needs more registers than copying, so it has a kernel of its own.
template <bool Quantizes>
__global__ void __launch_bounds__(kThreads)
    append_kernel(const __grid_constant__ Arguments arguments) {
  const core::Append& append = arguments.append;
  ptx::pdl_trigger_and_wait();
  const bool sorted =
      !append.fresh.offsets ||
      __syncthreads_and(core::sums_are_sound(append.fresh, append.batch, thread_in_cta())) != 0;
  for (int64_t row = blockIdx.x; row < append.rows(); row += gridDim.x) {
    const core::Move move = core::find_move(append, row, sorted);
    if (!move.valid) continue;
    copy_token<Quantizes>(append.k, move, append.heads, arguments.k_in_packets);
    copy_token<Quantizes>(append.v, move, append.heads, arguments.v_in_packets);
  }
  if (append.slots) return;
  // From the far end of the grid, which has threads to spare for this.
  for (int64_t sequence = int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x;
       sequence < append.batch; sequence += int64_t{gridDim.x} * kThreads)
    core::mark_lost_tokens(append, static_cast<int32_t>(sequence), sorted);
}

bool in_packets(const core::CacheTransfer& transfer) {
  return has_whole_packets(transfer.from, transfer.dim) &&
         has_whole_packets(transfer.to, transfer.dim);
}

}  // namespace

void append(const core::Append& append, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const Arguments arguments{append, in_packets(append.k), in_packets(append.v)};
  const int64_t ctas = append.rows() + core::ceil_div(append.batch, kThreads);
  const int64_t most = most_append_ctas(append.fresh.offsets ? append.batch : 0);
  const Grid grid{core::lesser(ctas, most), kThreads};
  if (core::is_quantized(append.k.to) || core::is_quantized(append.v.to))
    return launch_kernel<append_kernel<true>>(grid, arguments, launch);
  launch_kernel<append_kernel<false>>(grid, arguments, launch);
}

}  // namespace rapt::cuda
