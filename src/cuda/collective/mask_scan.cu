// Classifies a mask's tiles as hidden, untouched or mixed, with a warp for each tile.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/prepared_job.hpp"

namespace rapt::cuda {
namespace {

constexpr int kWarps = 4;
constexpr uint32_t kMixed = MaskSummary::kShows | MaskSummary::kAlters;

struct Arguments {
  Job job;
  SummaryShape shape;
  bool aligned;
};

// The part of the mask under one tile. A broadcast axis has extent 1.
struct Patch {
  int64_t first;
  int heads;
  int queries;
  int keys;
};

RAPT_DEVICE Patch find_patch(const Job& job, const SummaryShape& shape, int64_t tile) {
  const core::Problem& problem = job.problem;
  const core::Mask& mask = problem.mask;
  const auto next = [&tile](int64_t count) {
    const int64_t index = tile % count;
    tile /= count;
    return index;
  };
  const int64_t key = next(shape.key_tiles) * job.tiling.keys;
  const int64_t query = next(shape.query_tiles) * job.tiling.tokens;
  const int64_t head = next(shape.head_groups) * job.tiling.heads;
  const auto extent = [](int64_t stride, int size, int64_t left) {
    return stride != 0 ? static_cast<int>(core::lesser<int64_t>(size, left)) : 1;
  };
  return {mask.offset(tile, head, query) + key * mask.dim_stride,
          extent(mask.head_stride, job.tiling.heads, job.tiling.heads),
          extent(mask.token_stride, job.tiling.tokens,
                 core::lesser<int64_t>(mask.queries, problem.queries.capacity) - query),
          extent(mask.dim_stride, job.tiling.keys,
                 core::lesser<int64_t>(mask.keys, problem.keys.capacity) - key)};
}

RAPT_DEVICE uint32_t kind_of(bool shows, bool alters) {
  return (shows ? MaskSummary::kShows : 0) | (alters ? MaskSummary::kAlters : 0);
}

// Visits every piece of `width` elements, several in flight for each lane, until the tile is mixed.
template <class Load, class Classify>
RAPT_DEVICE uint32_t scan_patch(const core::Mask& mask, const Patch& patch, int width, Load load,
                                Classify classify) {
  constexpr int kInFlight = 4;
  const uint32_t pieces = patch.keys / width;
  const uint32_t last = patch.queries * pieces - 1;
  uint32_t kind = 0;
  for (int head = 0; head < patch.heads; ++head) {
    for (uint32_t start = 0; start <= last && kind != kMixed; start += 32 * kInFlight) {
      decltype(load(0)) loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t index = min(start + 32 * i + lane_id(), last);
        loaded[i] = load(patch.first + mask.offset(0, head, index / pieces) +
                         index % pieces * width * mask.dim_stride);
      }
#pragma unroll
      for (const auto& piece : loaded) kind |= classify(piece);
      kind = __reduce_or_sync(kWholeWarp, kind);
    }
  }
  return kind;
}

RAPT_DEVICE uint32_t scan_elements(const core::Mask& mask, const Patch& patch) {
  return scan_patch(
      mask, patch, 1, [&](int64_t offset) { return core::mask_bias<double>(mask, offset); },
      [](double bias) { return kind_of(bias != -INFINITY, bias != 0); });
}

RAPT_DEVICE uint32_t scan_vectors(const core::Mask& mask, const Patch& patch) {
  using core::Element;
  const int bytes = core::bytes_of(mask.element);
  const bool boolean = mask.element == Element::boolean;
  // A word of false, or of -inf.
  const uint32_t all_hidden = boolean                        ? 0
                              : mask.element == Element::f32 ? 0xFF800000
                              : mask.element == Element::f16 ? 0xFC00FC00
                                                             : 0xFF80FF80;
  const auto load = [&](int64_t offset) {
    return *reinterpret_cast<const uint4*>(static_cast<const char*>(mask.data) + offset * bytes);
  };
  return scan_patch(mask, patch, 16 / bytes, load, [&](uint4 vector) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    uint32_t shows = 0;
    uint32_t alters = 0;
    for (const uint32_t word : words) {
      shows |= word ^ all_hidden;
      const uint32_t zero_bytes = (word - 0x01010101) & ~word & 0x80808080;
      alters |= boolean ? zero_bytes : word;
    }
    return kind_of(shows != 0, alters != 0);
  });
}

__global__ __launch_bounds__(32 *
                             kWarps) void scan_mask(const __grid_constant__ Arguments arguments) {
  const auto& [job, shape, aligned] = arguments;
  const core::Mask& mask = job.problem.mask;
  ptx::pdl_trigger_and_wait();
  for (int64_t tile = blockIdx.x * kWarps + threadIdx.x / 32; tile < shape.tiles();
       tile += gridDim.x * kWarps) {
    const Patch patch = find_patch(job, shape, tile);
    Patch whole = patch;
    whole.keys = aligned ? patch.keys & -(16 / core::bytes_of(mask.element)) : 0;
    const Patch rest{patch.first + whole.keys, patch.heads, patch.queries, patch.keys - whole.keys};
    uint32_t kind = whole.keys > 0 ? scan_vectors(mask, whole) : 0;
    if (rest.keys > 0 && kind != kMixed) kind |= scan_elements(mask, rest);
    if (lane_id() == 0) job.summary.kinds[tile] = kind;
  }
}

}  // namespace

void launch_mask_scan(const Job& job, const SummaryShape& shape, const core::Launch& launch) {
  const core::Mask& mask = job.problem.mask;
  const bool aligned = mask.element != core::Element::f64 && has_aligned_rows(mask, 16);
  const int64_t ctas =
      core::lesser<int64_t>(core::ceil_div<int64_t>(shape.tiles(), kWarps), 1 << 20);
  launch_kernel<scan_mask>({ctas, 32 * kWarps}, Arguments{job, shape, aligned}, launch);
}

}  // namespace rapt::cuda
