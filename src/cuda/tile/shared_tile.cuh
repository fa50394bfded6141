// A tile of 16-bit rows in shared memory, and how a warp fills it.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/copy.cuh"

namespace rapt::cuda {

// Boxes of 64 columns, one after another, with the 16-byte chunks of each row swizzled as TMA and
// wgmma have them. The same order spares ldmatrix its bank conflicts.
template <int Rows, int Dim>
struct SharedTile {
  static constexpr int kRows = Rows;
  static constexpr int kDim = Dim;
  static constexpr int kBoxes = (Dim + 63) / 64;
  static constexpr int kBoxBytes = Rows * 128;
  static constexpr int kBytes = kBoxes * kBoxBytes;

  uint32_t address;

  RAPT_DEVICE uint32_t chunk(int row, int index) const {
    return address + index / 8 * kBoxBytes + row * 128 + (index % 8 ^ row & 7) * 16;
  }

  // Where matmul step `step` (16 columns) starts, before the swizzle.
  static RAPT_DEVICE constexpr int step_offset(int step) {
    return step / 4 * kBoxBytes + step % 4 * 32;
  }

  // The lane's ldmatrix address for 16 rows by 16 columns, as mma's A operand or a transposed B.
  RAPT_DEVICE uint32_t fragment(int first_row, int step) const {
    return lane_chunk(first_row, lane_id() % 16, step, lane_id() / 16);
  }

  // The same as two B operands of 8 rows each.
  RAPT_DEVICE uint32_t row_fragment(int first_row, int step) const {
    return lane_chunk(first_row, lane_id() % 8 + lane_id() / 16 * 8, step, lane_id() / 8 % 2);
  }

  // The warp copies Count rows; lane i has row i's address, or null for zeros. Columns from `dim`
  // on are zeros too.
  template <int Count, int Unroll = Count / 4>
  RAPT_DEVICE void copy_rows(int first_row, const char* lane_row, int dim) const {
    const int piece = lane_id() % 8;
#pragma unroll Unroll
    for (int group = 0; group < Count; group += 4) {
      const int row = group + lane_id() / 8;
      const auto* from = reinterpret_cast<const char*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(lane_row), row));
      copy_piece(first_row, row, from + piece * 16, from != nullptr, dim - piece * 8);
    }
  }

  // The same for rows `stride` bytes apart. `from` is the lane's piece of row lane / 8, and the
  // rows outside `wanted` are zeros.
  template <int Count>
  RAPT_DEVICE void copy_run(int first_row, const char* from, int64_t stride, core::Range wanted,
                            int dim) const {
    const int piece = lane_id() % 8;
#pragma unroll
    for (int group = 0; group < Count; group += 4, from += 4 * stride) {
      const int row = group + lane_id() / 8;
      copy_piece(first_row, row, from, row >= wanted.begin && row < wanted.end, dim - piece * 8);
    }
  }

  // The same for the whole tile, from a list of its rows' addresses.
  RAPT_DEVICE void copy_listed(const char* const* rows, int dim) const {
    const int piece = lane_id() % 8;
#pragma unroll 1
    for (int first = 0; first < Rows; first += 16) {
      const char* from[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) from[i] = rows[first + 4 * i + lane_id() / 8];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        copy_piece(first, 4 * i + lane_id() / 8, from[i] + piece * 16, from[i] != nullptr,
                   dim - piece * 8);
    }
  }

 private:
  RAPT_DEVICE void copy_piece(int first_row, int row, const char* from, bool read,
                              int columns) const {
    const uint32_t to = address + (first_row + row) * 128 + (lane_id() % 8 ^ row & 7) * 16;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      ptx::copy_async(to + box * kBoxBytes, from + box * 128, read && box * 64 < columns);
  }

  // `first_row` is a multiple of 8, so it does not enter the swizzle.
  RAPT_DEVICE uint32_t lane_chunk(int first_row, int row, int step, int half) const {
    const int swizzled = (row * 128 + (half ^ row % 8) * 16) ^ step % 4 * 32;
    return address + swizzled + first_row * 128 + step / 4 * kBoxBytes;
  }
};

RAPT_DEVICE const char* row_address(const core::View& view, int64_t offset) {
  return static_cast<const char*>(view.data) + offset * 2;
}

// A key of a work's KV head, which may be one that must not be read.
class KeyRow {
 public:
  // Unsigned, since the last tile may reach past 2^31.
  RAPT_DEVICE KeyRow(const Job& job, const core::Work& work, uint32_t key) : place_{-1, 0} {
    if (work.sequence.keys.contains(key))
      place_ = core::find_key(job.problem, work.sequence, static_cast<int32_t>(key));
  }

  RAPT_DEVICE const char* in(const core::View& view, const core::Work& work) const {
    if (place_.outer < 0) return nullptr;
    return row_address(view, core::key_offset(view, place_, work.kv_head));
  }

 private:
  core::KeyPlace place_;
};

// Null for a row that sees nothing.
RAPT_DEVICE const char* query_row(const Job& job, const core::Work& work, int tile_row) {
  const Row row = find_row(job, work, tile_row);
  if (!row.exists || row.query >= work.sequence.queries) return nullptr;
  return row_address(job.problem.q,
                     core::query_offset(job.problem.q, work.sequence, row.head, row.query));
}

// K and V tiles of one pipeline stage.
template <int Keys, int QkDim, int VDim>
struct KeyValueStage {
  using KeyTile = SharedTile<Keys, QkDim>;
  using ValueTile = SharedTile<Keys, VDim>;
  static constexpr int kBytes = KeyTile::kBytes + ValueTile::kBytes;

  KeyTile keys;
  ValueTile values;

  RAPT_DEVICE KeyValueStage(uint32_t first_stage, int stage)
      : keys{first_stage + stage * kBytes}, values{keys.address + KeyTile::kBytes} {}
};

// Fills a warp's share of the rows of each stage.
template <class Stage, int Warps>
class StageLoader {
 public:
  RAPT_DEVICE StageLoader(const Job& job, const core::Work& work, int warp)
      : keys_(lane_piece(job.problem.k, work)),
        values_(lane_piece(job.problem.v, work)),
        first_row_(warp * kEach) {}

  RAPT_DEVICE void load(const Job& job, const core::Work& work, const Stage& stage,
                        int tile) const {
    const core::Problem& problem = job.problem;
    const uint32_t key = uint32_t(tile) * Stage::KeyTile::kRows + first_row_;
    if (job.run_keys < kEach) {
      const KeyRow row(job, work, key + lane_id() % kEach);
      stage.keys.template copy_rows<kEach, 2>(first_row_, row.in(problem.k, work), problem.qk_dim);
      stage.values.template copy_rows<kEach, 2>(first_row_, row.in(problem.v, work), problem.v_dim);
      return;
    }
    const core::Range readable = work.sequence.keys;
    const core::Range wanted{static_cast<int>(readable.begin - key),
                             static_cast<int>(readable.end - key)};
    core::KeyPlace place;
    if (wanted.end > 0) place = core::find_key(problem, work.sequence, static_cast<int>(key));
    stage.keys.template copy_run<kEach>(first_row_,
                                        keys_ + 2 * core::key_offset(problem.k, place, 0),
                                        2 * problem.k.token_stride, wanted, problem.qk_dim);
    stage.values.template copy_run<kEach>(first_row_,
                                          values_ + 2 * core::key_offset(problem.v, place, 0),
                                          2 * problem.v.token_stride, wanted, problem.v_dim);
  }

 private:
  static constexpr int kEach = Stage::KeyTile::kRows / Warps;
  static_assert(kEach % 8 == 0 && kEach <= 32);

  static RAPT_DEVICE const char* lane_piece(const core::View& view, const core::Work& work) {
    return row_address(view, view.offset(0, work.kv_head, lane_id() / 8) + lane_id() % 8 * 8);
  }

  const char* keys_;
  const char* values_;
  int first_row_;
};

}  // namespace rapt::cuda
