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
    return address + index / 8 * kBoxBytes + row * 128 + (index % 8 ^ row % 8) * 16;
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
      const uint32_t to = address + (first_row + row) * 128 + (piece ^ row % 8) * 16;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        ptx::copy_async(to + box * kBoxBytes, from + piece * 16 + box * 128,
                        from != nullptr && piece * 8 < dim - box * 64);
    }
  }

 private:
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

// K and V tiles of one pipeline stage, which the block's warps fill together.
template <int Keys, int QkDim, int VDim>
struct KeyValueStage {
  using KeyTile = SharedTile<Keys, QkDim>;
  using ValueTile = SharedTile<Keys, VDim>;
  static constexpr int kBytes = KeyTile::kBytes + ValueTile::kBytes;

  KeyTile keys;
  ValueTile values;

  RAPT_DEVICE KeyValueStage(uint32_t first_stage, int stage)
      : keys{first_stage + stage * kBytes}, values{keys.address + KeyTile::kBytes} {}

  template <int Warps>
  RAPT_DEVICE void load(const Job& job, const core::Work& work, int tile, int warp) const {
    constexpr int kEach = Keys / Warps;
    static_assert(kEach % 8 == 0 && kEach <= 32);
    const KeyRow row(job, work, uint32_t(tile) * Keys + warp * kEach + lane_id() % kEach);
    keys.template copy_rows<kEach>(warp * kEach, row.in(job.problem.k, work), job.problem.qk_dim);
    values.template copy_rows<kEach>(warp * kEach, row.in(job.problem.v, work), job.problem.v_dim);
  }
};

}  // namespace rapt::cuda
