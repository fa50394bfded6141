// The short kernels' shared memory, and how it is filled.
#pragma once

#include "cuda/sm80/short/scheduler.cuh"

namespace rapt::cuda::shorts {

// A warp's rows of Q. It is laid out by bytes, so that head sizes 32 and 96 get rows of 64.
template <class C>
using QueryTile = SharedTile<kWarpRows, 2 * C::kDim, 1>;

// K and V, each a series of boxes as in a SharedTile, but with a number of rows that the host
// chooses.
template <class C>
struct KeyBuffer {
  static constexpr int kSpan = QueryTile<C>::kSpan;
  static constexpr int kBoxes = QueryTile<C>::kBoxes;
  static constexpr int kBoxSteps = kSpan / 32;
  using Box = SharedTile<kKeyStep, kSpan, 1>;

  uint32_t address;
  uint32_t box_bytes;

  RAPT_DEVICE KeyBuffer from_row(int row) const { return {address + row * kSpan, box_bytes}; }
  RAPT_DEVICE Box keys(int box) const { return {address + box * box_bytes}; }
  RAPT_DEVICE Box values(int box) const { return keys(kBoxes + box); }
};

// base + index * stride, in one instruction.
template <class Byte>
RAPT_DEVICE Byte* step_from(Byte* base, int32_t index, int32_t stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(index), "r"(stride));
  return base;
}

// Calls visit(shared address, global address, wanted) for each of the lane's chunks of a warp's 16
// rows of q or out. Those of the work tile's first `rows` rows and `dim` columns are wanted.
template <class C, class Byte, class Visit>
RAPT_DEVICE void for_each_chunk(const Job& job, QueryTile<C> tile, Byte* first, RowSteps steps,
                                int first_row, int rows, int dim, Visit visit) {
  using Tile = QueryTile<C>;
  const int lane = hint::no_hoist_thread() % 32;
  const int chunk = Tile::copied_chunk(lane);
  const uint32_t place = tile.chunk(Tile::copied_row(lane), chunk);
#pragma unroll
  for (int some = 0; some < kWarpRows; some += 512 / Tile::kSpan) {
    const int row = first_row + some + Tile::copied_row(lane);
    Byte* address = step_from(first, steps.of(job, row) + chunk, 16);
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box)
      visit(Tile::below(place, some) + box * Tile::kBoxBytes, address + box * Tile::kSpan,
            row < rows && box * Tile::kBoxColumns / 2 + chunk * 8 < dim);
  }
}

// The CTA copies `some` keys of a head group to the buffer's first rows, up to a whole step. Keys
// that no row of the work tile sees are zeros.
template <class C>
RAPT_DEVICE void load_keys(const Job& job, const Assignment& assigned, uint32_t head_group,
                           core::Range some, KeyBuffer<C> buffer) {
  using Buffer = KeyBuffer<C>;
  using Box = typename Buffer::Box;
  const core::Problem& problem = job.problem;
  const uint32_t thread = hint::no_hoist_thread();
  const int chunk = Box::copied_chunk(thread % 32);
  // Each warp takes 8 rows at a time, so that a lane's swizzle stays the same.
  const int row = thread / 32 * 8 + Box::copied_row(thread % 32);
  const uint32_t rows_at_once = blockDim.x / 4;
  const core::Range readable = assigned.keys;
  const int end = some.begin + ((some.end - some.begin + kKeyStep - 1) & -kKeyStep);
  const auto k_stride = static_cast<int32_t>(2 * problem.k.token_stride);
  const auto v_stride = static_cast<int32_t>(2 * problem.v.token_stride);
  const char* k = assigned.k + head_group * (2 * problem.k.head_stride) + chunk * 16;
  const char* v = assigned.v + head_group * (2 * problem.v.head_stride) + chunk * 16;
  uint32_t to = buffer.keys(0).chunk(row, chunk);
#pragma unroll 1
  for (int first = some.begin + row; first < end; first += rows_at_once) {
#pragma unroll
    for (int more = 0; more < 8; more += 512 / Buffer::kSpan) {
      const int key = first + more;
      const bool reads = uint32_t(key - readable.begin) < readable.end - readable.begin;
#pragma unroll
      for (int box = 0; box < Buffer::kBoxes; ++box) {
        const int byte = box * Buffer::kSpan;
        const uint32_t place = Box::below(to, more) + box * buffer.box_bytes;
        ptx::copy_async(place, step_from(k, key, k_stride) + byte,
                        reads && byte / 2 + chunk * 8 < problem.qk_dim);
        ptx::copy_async(place + Buffer::kBoxes * buffer.box_bytes,
                        step_from(v, key, v_stride) + byte,
                        reads && byte / 2 + chunk * 8 < problem.v_dim);
      }
    }
    to += rows_at_once * Buffer::kSpan;
  }
}

}  // namespace rapt::cuda::shorts
