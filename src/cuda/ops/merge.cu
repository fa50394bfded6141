// Merging results: a thread adds up one packet of one row, or one element of it, over all parts.
#include <algorithm>

#include "core/ops/quantize_results.hpp"
#include "cuda/ops/merge.hpp"
#include "cuda/ops/packets.cuh"
#include "cuda/ops/warp_lanes.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMostCtas = 1 << 16;

struct Arguments {
  core::Merge merge;  // its list is on the device, or is null for `parts`
  core::Partial parts[kInlineParts];
};

struct ListPiece {
  core::Partial* to;
  int64_t count;
  core::Partial parts[kInlineParts];
};

// A graph keeps a kernel's arguments, whereas a captured copy would keep only a host address.
__global__ void __launch_bounds__(kInlineParts)
    store_list_piece(const __grid_constant__ ListPiece piece) {
  ptx::pdl_trigger_and_wait();
  if (threadIdx.x < piece.count) piece.to[threadIdx.x] = piece.parts[threadIdx.x];
}

template <core::Element E, int kWidth>
struct alignas(kWidth* core::bytes_of(E)) Elements {
  static constexpr int kBytes = core::bytes_of(E);
  using Stored =
      std::conditional_t<kBytes == 8, double, std::conditional_t<kBytes == 4, float, uint16_t>>;
  Stored values[kWidth];

  static RAPT_DEVICE Elements& at(const core::View& view, core::RowPlace place, int64_t column) {
    Stored* first = static_cast<Stored*>(view.data) + place.in(view) + column * view.dim_stride;
    return *reinterpret_cast<Elements*>(first);
  }
};

// A row with no elements still has an LSE to write.
RAPT_SHARED int32_t threads_per_row(int32_t dim, int32_t width) {
  return core::greater(dim / width, 1);
}

template <core::Element E, class Real, int kWidth>
__global__ void __launch_bounds__(kThreads, 4)
    merge_kernel(const __grid_constant__ Arguments arguments) {
  using Packet = Elements<E, kWidth>;
  const core::Merge& merge = arguments.merge;
  const core::Partial* parts = merge.parts != nullptr ? merge.parts : arguments.parts;
  const int32_t row_threads = threads_per_row(merge.dim, kWidth);
  ptx::pdl_trigger_and_wait();

  for (int64_t unit = int64_t{blockIdx.x} * kThreads + threadIdx.x;
       unit < merge.rows() * row_threads; unit += int64_t{gridDim.x} * kThreads) {
    const core::RowPlace place = merge.place_of(unit / row_threads);
    const int64_t column = unit % row_threads * kWidth;
    const auto total = core::total_state<Real>(parts, merge.count, place);
    if (column == 0) core::store_merged_lse(merge.result.lse, place, total);
    if (merge.dim == 0) continue;

    Real o_accum[kWidth] = {};
    for (int64_t part = 0; part < merge.count; ++part) {
      const Packet packet = Packet::at(parts[part].out, place, column);
      const auto state = core::state_of<Real>(parts[part], place);
      if (state.empty()) continue;
      const Real factor = core::merge_factor(state, total);
#pragma unroll
      for (int index = 0; index < kWidth; ++index)
        o_accum[index] += factor * core::load_real<Real>(packet.values, E, index);
    }
    Packet result;
#pragma unroll
    for (int index = 0; index < kWidth; ++index)
      core::store_real(result.values, E, index, o_accum[index]);
    Packet::at(merge.result.out, place, column) = result;
  }
}

struct QuantizingArguments : Arguments {
  core::Operand out;
};

// A warp adds up a whole row, since a block's scale depends on all its columns.
template <class Real>
__global__ void __launch_bounds__(kThreads)
    quantizing_merge_kernel(const __grid_constant__ QuantizingArguments arguments) {
  constexpr int kWarps = kThreads / 32;
  constexpr int kAtOnce = 4;
  __shared__ float rows[kWarps][core::kMaxHeadSize];
  float* values = rows[threadIdx.x / 32];
  const core::Merge& merge = arguments.merge;
  const core::Partial* parts = merge.parts != nullptr ? merge.parts : arguments.parts;
  ptx::pdl_trigger_and_wait();

  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; row < merge.rows();
       row += int64_t{gridDim.x} * kWarps) {
    const core::RowPlace place = merge.place_of(row);
    const auto total = core::total_state<Real>(parts, merge.count, place);
    if (lane_id() == 0) core::store_merged_lse(merge.result.lse, place, total);
    for (int first = lane_id(); first < merge.dim; first += 32 * kAtOnce) {
      Real o_accum[kAtOnce] = {};
      for (int64_t part = 0; part < merge.count; ++part) {
        const auto state = core::state_of<Real>(parts[part], place);
        if (state.empty()) continue;
        const Real factor = core::merge_factor(state, total);
        const core::View& from = parts[part].out;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int64_t column = min(first + 32 * i, merge.dim - 1);
          o_accum[i] += factor * core::load_real<Real>(from.data, from.element,
                                                       place.in(from) + column * from.dim_stride);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) values[first + 32 * i] = static_cast<float>(o_accum[i]);
    }
    __syncwarp();
    core::quantize_row<WarpLanes>({.data = values, .dim_stride = 1}, 0, arguments.out, place,
                                  merge.dim);
    __syncwarp();
  }
}

Arguments arguments_for(const core::Merge& merge, const core::Launch& launch) {
  Arguments arguments{merge, {}};
  constexpr auto kPiece = static_cast<int64_t>(kInlineParts);
  if (merge.count <= kPiece) {
    std::copy_n(merge.parts, merge.count, arguments.parts);
    arguments.merge.parts = nullptr;
    return arguments;
  }
  auto* list = static_cast<core::Partial*>(launch.workspace);
  for (int64_t first = 0; first < merge.count; first += kPiece) {
    ListPiece piece{list + first, std::min(kPiece, merge.count - first), {}};
    std::copy_n(merge.parts + first, piece.count, piece.parts);
    launch_kernel<store_list_piece>({1, kInlineParts}, piece, launch);
  }
  arguments.merge.parts = list;
  return arguments;
}

template <core::Element E, class Real, int kWidth>
void launch_merge(const Arguments& arguments, const core::Launch& launch) {
  const int64_t threads = arguments.merge.rows() * threads_per_row(arguments.merge.dim, kWidth);
  const int64_t ctas = std::min(core::ceil_div<int64_t>(threads, kThreads), kMostCtas);
  launch_kernel<merge_kernel<E, Real, kWidth>>({ctas, kThreads}, arguments, launch);
}

}  // namespace

void merge(const core::Merge& merge, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const auto in_packets = [&](const core::Partial& part) {
    return has_whole_packets(part.out, merge.dim);
  };
  const bool all_in_packets =
      in_packets(merge.result) && std::all_of(merge.parts, merge.parts + merge.count, in_packets);
  const Arguments arguments = arguments_for(merge, launch);
  core::with_merge_types(merge, [&]<core::Element E, class Real>() {
    if (all_in_packets) {
      launch_merge<E, Real, kPacketBytes / core::bytes_of(E)>(arguments, launch);
    } else {
      launch_merge<E, Real, 1>(arguments, launch);
    }
  });
}

void merge_and_quantize(const core::Merge& merge, const core::Operand& out,
                        const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const QuantizingArguments arguments{arguments_for(merge, launch), out};
  const Grid grid{std::min(core::ceil_div<int64_t>(merge.rows(), kThreads / 32), kMostCtas),
                  kThreads};
  merge.needs_double() ? launch_kernel<quantizing_merge_kernel<double>>(grid, arguments, launch)
                       : launch_kernel<quantizing_merge_kernel<float>>(grid, arguments, launch);
}

}  // namespace rapt::cuda
