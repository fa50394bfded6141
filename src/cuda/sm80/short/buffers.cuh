// The short kernels' shared memory, and how it is filled.
#pragma once

#include "cuda/sm80/short/pieces.cuh"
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
  int key_boxes;
  int value_boxes;

  static RAPT_DEVICE KeyBuffer of(const Arguments& arguments, uint32_t address) {
    return {address, uint32_t(arguments.buffer_keys) * kSpan,
            C::kIsWide ? arguments.key_boxes : kBoxes, C::kIsWide ? arguments.value_boxes : kBoxes};
  }

  RAPT_DEVICE KeyBuffer from_row(int row) const {
    return {address + row * kSpan, box_bytes, key_boxes, value_boxes};
  }
  RAPT_DEVICE Box keys(int box) const { return {address + box * box_bytes}; }
  RAPT_DEVICE Box values(int box) const { return keys(key_boxes + box); }
  RAPT_DEVICE uint32_t end() const { return values(value_boxes).address; }

  // Each side has at least two.
  RAPT_DEVICE bool has_keys(int box) const { return box < 2 || box < key_boxes; }
  RAPT_DEVICE bool has_values(int box) const { return box < 2 || box < value_boxes; }
};

template <class C>
RAPT_DEVICE bool moves_pieces(const Arguments& arguments) {
  return C::kIsWide ? arguments.piece_bytes != kChunkBytes : C::kMayMovePieces;
}

template <class C>
RAPT_DEVICE auto boxes_of(QueryTile<C> tile, int boxes) {
  using Tile = QueryTile<C>;
  return Boxes<Tile::kSpan>{tile.address, Tile::kBoxBytes, boxes * Tile::kSpan};
}

// base + index * stride, in one instruction.
template <class Byte>
RAPT_DEVICE Byte* step_from(Byte* base, int32_t index, int32_t stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(index), "r"(stride));
  return base;
}

// Calls visit(box, shared address, global address, wanted) for each of the lane's chunks of a
// warp's 16 rows of q or out. Those of the work tile's first `rows` rows and `dim` columns are
// wanted.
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
      visit(box, Tile::below(place, some) + box * Tile::kBoxBytes, address + box * Tile::kSpan,
            row < rows && box * Tile::kBoxColumns / 2 + chunk * 8 < dim);
  }
}

// The same rows one by one, for copies in smaller pieces.
RAPT_DEVICE auto rows_from(const Arguments& arguments, const char* first, RowSteps steps,
                           int first_row, int rows, int dim) {
  return [=, &arguments](int row) {
    row += first_row;
    return GlobalRow{step_from(first, steps.of(arguments.job, row), arguments.piece_bytes),
                     row < rows ? 2 * dim : 0};
  };
}

// Brings a row into the L2. `sharers` lanes do that together.
RAPT_DEVICE void prefetch_row(GlobalRow row, int sharer, int sharers) {
  constexpr int kLine = 128;
  if (row.bytes == 0) return;
#pragma unroll 1
  for (int byte = sharer * kLine; byte < row.bytes + kLine - 2; byte += sharers * kLine)
    ptx::prefetch_to_l2(row.address + min(byte, row.bytes - 2));
}

RAPT_DEVICE auto query_rows(const Arguments& arguments, const Assignment& assigned,
                            uint32_t head_group, int first_row, int live_rows) {
  const RowSteps steps = arguments.q_steps;
  return rows_from(arguments, assigned.q + head_group * steps.head_group_bytes, steps, first_row,
                   live_rows, arguments.job.problem.qk_dim);
}

// A head group's rows of k or v from `first_key`. Those that no row of the work tile sees are not
// wanted.
RAPT_DEVICE auto key_rows(const core::Problem& problem, const Assignment& assigned,
                          uint32_t head_group, int first_key, bool of_values) {
  const core::View& view = of_values ? problem.v : problem.k;
  const char* first = (of_values ? assigned.v : assigned.k) + head_group * (2 * view.head_stride);
  return [=, readable = assigned.keys, stride = static_cast<int32_t>(2 * view.token_stride),
          bytes = 2 * (of_values ? problem.v_dim : problem.qk_dim)](int row) {
    const int key = first_key + row;
    const bool reads = uint32_t(key - readable.begin) < readable.end - readable.begin;
    return GlobalRow{step_from(first, key, stride), reads ? bytes : 0};
  };
}

// The CTA brings a head group's first keys into the L2.
RAPT_DEVICE void prefetch_keys(const Arguments& arguments, const Assignment& assigned,
                               uint32_t head_group) {
  constexpr int kMostKeys = 256;
  const core::Range keys = assigned.keys;
  const uint32_t thread = hint::no_hoist_thread();
  const auto row_at = key_rows(arguments.job.problem, assigned, head_group, keys.begin, thread % 2);
#pragma unroll 1
  for (int row = thread / 2; row < min(keys.end - keys.begin, kMostKeys); row += blockDim.x / 2)
    prefetch_row(row_at(row), 0, 1);
}

// The CTA copies `some` keys of a head group to the buffer's first rows, up to a whole step. Keys
// that no row of the work tile sees are zeros.
template <bool BesideAccum, class C>
RAPT_DEVICE void load_keys(const Arguments& arguments, const Assignment& assigned,
                           uint32_t head_group, core::Range some, KeyBuffer<C> buffer) {
  using Buffer = KeyBuffer<C>;
  using Box = typename Buffer::Box;
  const core::Problem& problem = arguments.job.problem;
  const uint32_t thread = hint::no_hoist_thread();
  const int rows = (some.end - some.begin + kKeyStep - 1) & -kKeyStep;
  if (moves_pieces<C>(arguments)) {
    constexpr int kGroup = kRowsInGroup<C::kDim, BesideAccum>;
#pragma unroll 1
    for (int side = 0; side < 2; ++side)
      load_pieces<C::kDim, kGroup>(
          Boxes<Buffer::kSpan>{buffer.keys(side * buffer.key_boxes).address, buffer.box_bytes,
                               (side == 0 ? buffer.key_boxes : buffer.value_boxes) * Buffer::kSpan},
          {int(thread / 32 * kGroup), int(blockDim.x / 32 * kGroup), rows}, arguments.piece_bytes,
          key_rows(problem, assigned, head_group, some.begin, side != 0));
    return;
  }
  const int chunk = Box::copied_chunk(thread % 32);
  // Each warp takes 8 rows at a time, so that a lane's swizzle stays the same.
  const int row = thread / 32 * 8 + Box::copied_row(thread % 32);
  const uint32_t rows_at_once = blockDim.x / 4;
  const core::Range readable = assigned.keys;
  const int end = some.begin + rows;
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
        if (buffer.has_keys(box))
          ptx::copy_async(place, step_from(k, key, k_stride) + byte,
                          reads && byte / 2 + chunk * 8 < problem.qk_dim);
        if (buffer.has_values(box))
          ptx::copy_async(place + buffer.key_boxes * buffer.box_bytes,
                          step_from(v, key, v_stride) + byte,
                          reads && byte / 2 + chunk * 8 < problem.v_dim);
      }
    }
    to += rows_at_once * Buffer::kSpan;
  }
}

}  // namespace rapt::cuda::shorts
