// A tile of 16-bit or 8-bit rows in shared memory, and how a warp fills it.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/streaming.cuh"

namespace rapt::cuda {

// A tile is a series of boxes (as TMA loads them) whose rows are kSpan bytes. The 16-byte chunks of
// each row are swizzled as TMA and wgmma have them, which also spares ldmatrix its bank conflicts.
template <int Rows, int Dim, int ElementBytes = 2>
struct SharedTile {
  static constexpr int kRows = Rows;
  static constexpr int kDim = Dim;
  static constexpr int kElementBytes = ElementBytes;
  static constexpr int kSpan = ElementBytes == 1 && Dim % 128 != 0 ? 64 : 128;
  static constexpr int kBoxColumns = kSpan / ElementBytes;
  static constexpr int kBoxes = (Dim + kBoxColumns - 1) / kBoxColumns;
  static constexpr int kBoxBytes = Rows * kSpan;
  static constexpr int kBytes = kBoxes * kBoxBytes;
  static constexpr int kSteps = Dim * ElementBytes / 32;  // a matmul step takes 32 bytes of a row

  uint32_t address;  // a multiple of 128

  // The tile whose row 0 is this one's `first_row`, a multiple of 8.
  RAPT_DEVICE SharedTile from_row(int first_row) const { return {address + first_row * kSpan}; }

  RAPT_DEVICE uint32_t chunk(int row, uint32_t index) const {
    return ((address + row * kSpan + swizzle(row) * 16) ^ index % kChunks * 16) +
           index / kChunks * kBoxBytes;
  }

  // chunk(row, first + n), where `first` is a multiple of Run and n is below it. For a constant n
  // this takes one instruction at most, wherever the sum carries nothing.
  template <int Run>
  RAPT_DEVICE uint32_t chunk_in_run(int row, uint32_t first, uint32_t n) const {
    if constexpr (Run % kChunks != 0 && kChunks % Run != 0) return chunk(row, first + n);
    return (chunk(row, first) ^ n % kChunks * 16) + n / kChunks * kBoxBytes;
  }

  // The same place `rows` further down, where adding those to its row carries nothing.
  static RAPT_DEVICE uint32_t below(uint32_t place, int rows) {
    return (place ^ swizzle(rows) * 16) + rows * kSpan;
  }

  // Where a matmul step starts, before the swizzle.
  static RAPT_DEVICE constexpr int step_offset(int step) {
    return step / kBoxSteps * kBoxBytes + step % kBoxSteps * 32;
  }

  // The lane's ldmatrix address for one step of 16 rows, as mma's A operand or a transposed B.
  RAPT_DEVICE uint32_t fragment(int first_row, int step) const {
    return lane_chunk(first_row, lane_id() % 16, step, lane_id() / 16);
  }

  // The same as two B operands of 8 rows each.
  RAPT_DEVICE uint32_t row_fragment(int first_row, int step) const {
    return lane_chunk(first_row, lane_id() % 8 + lane_id() / 16 * 8, step, lane_id() / 8 % 2);
  }

  // In each copy of a few rows, the lane has this chunk of this one.
  static RAPT_DEVICE int copied_row(int lane = lane_id()) { return lane / kChunks; }
  static RAPT_DEVICE int copied_chunk(int lane = lane_id()) { return lane % kChunks; }

  // The warp copies Count rows; lane i has row i's address, or null for zeros. Columns from `dim`
  // on are zeros too. With Once, the L2 is told that nobody will read them again.
  template <int Count, int Unroll = Count / 4, bool Once = false>
  RAPT_DEVICE void copy_rows(int first_row, const char* own_row, int dim) const {
#pragma unroll Unroll
    for (int group = 0; group < Count; group += kRowsInCopy) {
      const int row = group + copied_row();
      const auto* from = reinterpret_cast<const char*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_row), row));
      copy_chunks<Once>(first_row, row, from + copied_chunk() * 16, from != nullptr, dim);
    }
  }

  // The same for rows `stride` bytes apart. `from` is the lane's chunk of its first row, and the
  // rows outside `wanted` are zeros.
  template <int Count, bool Once = false>
  RAPT_DEVICE void copy_run(int first_row, const char* from, int64_t stride, core::Range wanted,
                            int dim) const {
#pragma unroll
    for (int group = 0; group < Count; group += kRowsInCopy, from += kRowsInCopy * stride) {
      const int row = group + copied_row();
      copy_chunks<Once>(first_row, row, from, row >= wanted.begin && row < wanted.end, dim);
    }
  }

  // The same for the whole tile, from a list of its rows' addresses.
  RAPT_DEVICE void copy_listed(const char* const* rows, int dim) const {
    const int lane = hint::no_hoist_thread() % 32;
#pragma unroll 1
    for (int first = 0; first < Rows; first += 4 * kRowsInCopy) {
      const char* from[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) from[i] = rows[first + kRowsInCopy * i + copied_row(lane)];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        copy_chunks(first, kRowsInCopy * i + copied_row(lane), from[i] + copied_chunk(lane) * 16,
                    from[i] != nullptr, dim, copied_chunk(lane));
    }
  }

 private:
  static constexpr int kChunks = kSpan / 16;
  static constexpr int kBoxSteps = kSpan / 32;
  static constexpr int kRowsInCopy = 32 / kChunks;

  static RAPT_DEVICE int swizzle(int row) { return kSpan == 128 ? row & 7 : row >> 1 & 3; }

  template <bool Once = false>
  RAPT_DEVICE void copy_chunks(int first_row, int row, const char* from, bool read, int dim,
                               int chunk = copied_chunk()) const {
    const uint32_t to = address + (first_row + row) * kSpan + (chunk ^ swizzle(row)) * 16;
    const int columns = dim - chunk * (16 / ElementBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      (Once ? ptx::stream_async : ptx::copy_async)(to + box * kBoxBytes, from + box * kSpan,
                                                   read && box * kBoxColumns < columns);
  }

  // `first_row` is a multiple of 8, so it does not enter the swizzle.
  RAPT_DEVICE uint32_t lane_chunk(int first_row, int row, int step, int chunk_in_step) const {
    const int swizzled =
        (row * kSpan + (chunk_in_step ^ swizzle(row)) * 16) ^ step % kBoxSteps * 32;
    return address + swizzled + first_row * kSpan + step / kBoxSteps * kBoxBytes;
  }
};

template <int ElementBytes = 2>
RAPT_DEVICE const char* row_address(const core::View& view, int64_t offset) {
  return static_cast<const char*>(view.data) + offset * ElementBytes;
}

// A key of a work tile's KV head, which may be one that must not be read.
class KeyRow {
 public:
  // Unsigned, since the last tile may reach past 2^31.
  RAPT_DEVICE KeyRow(const Job& job, const core::WorkTile& work, uint32_t key) : place_{-1, 0} {
    if (work.sequence.keys.contains(key))
      place_ = core::find_key(job.problem, work.sequence, static_cast<int32_t>(key));
  }

  template <int ElementBytes = 2>
  RAPT_DEVICE const char* in(const core::View& view, const core::WorkTile& work) const {
    if (place_.outer < 0) return nullptr;
    return row_address<ElementBytes>(view, core::key_offset(view, place_, work.kv_head));
  }

 private:
  core::KeyPlace place_;
};

// Null for a row that sees nothing.
template <int ElementBytes = 2>
RAPT_DEVICE const char* query_row(const Job& job, const core::WorkTile& work, int tile_row) {
  const Row row = find_row(job, work, tile_row);
  if (!row.exists || row.query >= work.sequence.queries) return nullptr;
  return row_address<ElementBytes>(
      job.problem.q, core::query_offset(job.problem.q, work.sequence, row.head, row.query));
}

// K and V tiles of one pipeline stage.
template <int Keys, int QkDim, int VDim, int ElementBytes = 2>
struct KeyValueStage {
  using KeyTile = SharedTile<Keys, QkDim, ElementBytes>;
  using ValueTile = SharedTile<Keys, VDim, ElementBytes>;
  static constexpr int kBytes = KeyTile::kBytes + ValueTile::kBytes;

  KeyTile keys;
  ValueTile values;

  RAPT_DEVICE KeyValueStage(uint32_t first_stage, int stage)
      : keys{first_stage + stage * kBytes}, values{keys.address + KeyTile::kBytes} {}
};

// Issues one warp's cp.async copies for a stage: an equal part of its rows.
template <class Stage, int Warps, bool Once = false>
class StageLoader {
 public:
  RAPT_DEVICE StageLoader(const Job& job, const core::WorkTile& work, int warp)
      : keys_(lane_chunk<typename Stage::KeyTile>(job.problem.k, work)),
        values_(lane_chunk<typename Stage::ValueTile>(job.problem.v, work)),
        first_row_(warp * kEach) {}

  RAPT_DEVICE void load(const Job& job, const core::WorkTile& work, const Stage& stage,
                        int tile) const {
    const core::Problem& problem = job.problem;
    const uint32_t key = uint32_t(tile) * Stage::KeyTile::kRows + first_row_;
    if (job.run_keys < kEach) {
      const KeyRow row(job, work, key + lane_id() % kEach);
      stage.keys.template copy_rows<kEach, 2, Once>(first_row_, row.in<kBytes>(problem.k, work),
                                                    problem.qk_dim);
      stage.values.template copy_rows<kEach, 2, Once>(first_row_, row.in<kBytes>(problem.v, work),
                                                      problem.v_dim);
      return;
    }
    const core::Range readable = work.sequence.keys;
    const core::Range wanted{static_cast<int>(readable.begin - key),
                             static_cast<int>(readable.end - key)};
    core::KeyPlace place;
    if (wanted.end > 0) place = core::find_key(problem, work.sequence, static_cast<int>(key));
    stage.keys.template copy_run<kEach, Once>(
        first_row_, keys_ + kBytes * core::key_offset(problem.k, place, 0),
        kBytes * problem.k.token_stride, wanted, problem.qk_dim);
    stage.values.template copy_run<kEach, Once>(
        first_row_, values_ + kBytes * core::key_offset(problem.v, place, 0),
        kBytes * problem.v.token_stride, wanted, problem.v_dim);
  }

 private:
  static constexpr int kEach = Stage::KeyTile::kRows / Warps;
  static_assert(kEach % 8 == 0 && kEach <= 32);

  static constexpr int kBytes = Stage::KeyTile::kElementBytes;

  template <class Tile>
  static RAPT_DEVICE const char* lane_chunk(const core::View& view, const core::WorkTile& work) {
    return row_address<kBytes>(view, view.offset(0, work.kv_head, Tile::copied_row())) +
           Tile::copied_chunk() * 16;
  }

  const char* keys_;
  const char* values_;
  int first_row_;
};

}  // namespace rapt::cuda
