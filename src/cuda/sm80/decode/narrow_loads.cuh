// The staged main loop's loads for 16-bit rows that 16-byte copies cannot serve: head sizes that
// are no multiple of 8, and rows that are not aligned or not contiguous.
#pragma once

#include "cuda/sm80/decode/config.cuh"

namespace rapt::cuda::decode {

// Columns `column` and `column` + 1 of a row of `dim`, which is 0 for a row that must not be read.
RAPT_DEVICE uint32_t gather_pair(const char* row, int64_t dim_stride, int column, int dim) {
  const uint16_t* first = reinterpret_cast<const uint16_t*>(row) + column * dim_stride;
  const uint32_t low = column < dim ? first[0] : 0;
  const uint32_t high = column + 1 < dim ? first[dim_stride] : 0;
  return low | high << 16;
}

// SharedTile::copy_rows with loads of Bytes bytes. No asynchronous copy is as narrow as an element,
// so those pass through the registers, two to a lane.
template <int Bytes, int Count, class Tile>
RAPT_DEVICE void copy_rows_by(Tile tile, int first_row, const char* own_row, int dim,
                              int64_t dim_stride) {
  constexpr int kLaneBytes = core::greater(Bytes, 4);
  constexpr int kRowLanes = Tile::kSpan / kLaneBytes;
  constexpr int kRowsInCopy = 32 / kRowLanes;
  constexpr int kAtOnce = Tile::kBoxes > 2 ? 1 : Bytes > 2 ? 4 : 16 / Tile::kBoxes;
  const int lane = hint::no_hoist_thread() % 32;
  const int byte = lane % kRowLanes * kLaneBytes;
#pragma unroll 1
  for (int first = lane / kRowLanes; first < Count; first += kAtOnce * kRowsInCopy) {
    const auto place = [&](int i, int box) {
      return tile.chunk(first_row + first + i * kRowsInCopy, byte / 16) + byte % 16 +
             box * Tile::kBoxBytes;
    };
    uint32_t pairs[kAtOnce][Tile::kBoxes];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto* from = reinterpret_cast<const char*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_row), first + i * kRowsInCopy));
      const int columns = from != nullptr ? dim : 0;
#pragma unroll
      for (int box = 0; box < Tile::kBoxes; ++box) {
        const int at = box * Tile::kSpan + byte;
        if constexpr (Bytes == 2)
          pairs[i][box] = gather_pair(from, dim_stride, at / 2, columns);
        else
          ptx::copy_part_async<Bytes>(place(i, box), from + at,
                                      core::clamp(2 * columns - at, 0, Bytes));
      }
    }
    if constexpr (Bytes == 2) {
#pragma unroll
      for (int i = 0; i < kAtOnce * Tile::kBoxes; ++i)
        *static_cast<uint32_t*>(__cvta_shared_to_generic(
            place(i / Tile::kBoxes, i % Tile::kBoxes))) = pairs[i / Tile::kBoxes][i % Tile::kBoxes];
    }
  }
}

// A warp's part of a stage. K and V share the code, since their tiles differ only in width.
template <class Stage>
RAPT_DEVICE void load_narrow_stage(const DecodeJob& decode, const core::WorkTile& work,
                                   const Stage& stage, int tile) {
  using KeyTile = typename Stage::KeyTile;
  using ValueTile = typename Stage::ValueTile;
  constexpr int kEach = KeyTile::kRows / kWarps;
  const core::Problem& problem = decode.job.problem;
  const int first_row = hint::no_hoist_thread() / 32 * kEach;
  const KeyRow row(decode.job, work,
                   uint32_t(tile) * KeyTile::kRows + first_row + lane_id() % kEach);
  const auto copy = [&](auto to, const core::View& view, int dim) {
    const char* own = row.in(view, work);
    if (decode.load_bytes == 8)
      copy_rows_by<8, kEach>(to, first_row, own, dim, 1);
    else if (decode.load_bytes == 4)
      copy_rows_by<4, kEach>(to, first_row, own, dim, 1);
    else
      copy_rows_by<2, kEach>(to, first_row, own, dim, view.dim_stride);
  };
  if constexpr (std::is_same_v<KeyTile, ValueTile>) {
#pragma unroll 1
    for (int is_v = 0; is_v < 2; ++is_v)
      copy(is_v ? stage.values : stage.keys, is_v ? problem.v : problem.k,
           is_v ? problem.v_dim : problem.qk_dim);
  } else {
    copy(stage.keys, problem.k, problem.qk_dim);
    copy(stage.values, problem.v, problem.v_dim);
  }
}

}  // namespace rapt::cuda::decode
