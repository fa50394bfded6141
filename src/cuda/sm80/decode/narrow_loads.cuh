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

// SharedTile::copy_rows for rows that are not contiguous. They pass through the registers an
// element at a time. Neighbouring lanes take neighbouring rows, which suits keys stored
// token-innermost.
template <int Count, class Tile>
RAPT_DEVICE void gather_rows(Tile tile, int first_row, const char* own_row, int dim,
                             int64_t dim_stride) {
  constexpr int kRowLanes = 32 / Count;
  constexpr int kAtOnce = Tile::kBoxes > 2 ? 1 : 2;
  const int lane = hint::no_hoist_thread() % 32;
  if (own_row == nullptr) dim = 0;
#pragma unroll 1
  for (int first = lane / Count; first < Tile::kDim / 8; first += kAtOnce * kRowLanes) {
    uint4 chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto pair = [&](int column) {
        return gather_pair(own_row, dim_stride, 8 * (first + i * kRowLanes) + column, dim);
      };
      chunks[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      ptx::store_shared(tile.chunk(first_row + lane % Count, first + i * kRowLanes), chunks[i]);
  }
}

// SharedTile::copy_rows with copies of Bytes bytes. Those must be aligned, so each row is copied
// from the last such boundary before it.
template <int Bytes, int Count, class Tile>
RAPT_DEVICE void copy_rows_by(Tile tile, int first_row, const char* own_row, int dim) {
  constexpr int kRowLanes = Tile::kSpan / Bytes;
  constexpr int kAtOnce = Tile::kBoxes > 2 || Bytes == 4 ? 1 : 32 / Bytes;
  const int lane = hint::no_hoist_thread() % 32;
  const int byte = lane % kRowLanes * Bytes;
#pragma unroll kAtOnce
  for (int first = 0; first < Count; first += 32 / kRowLanes) {
    const int row = first + lane / kRowLanes;
    const uintptr_t address = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_row), row);
    const int early = Bytes == 8 ? 0 : static_cast<int>(address % Bytes);
    const char* from = reinterpret_cast<const char*>(address - early) + byte;
    const int left = address != 0 ? 2 * dim + early - byte : 0;
    const uint32_t to = tile.chunk(first_row + row, byte / 16) + byte % 16;
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box)
      ptx::copy_part_async<Bytes>(to + box * Tile::kBoxBytes, from + box * Tile::kSpan,
                                  core::clamp(left - box * Tile::kSpan, 0, Bytes));
  }
}

// The warp loads Count rows in the fastest way that suits them all; lane i has row i % Count, or
// null for zeros. Returns how many bytes realign_rows must move that row once it has arrived.
template <int Count, class Tile>
RAPT_DEVICE uint32_t load_narrow_rows(Tile tile, int first_row, const char* own_row, int dim,
                                      int64_t dim_stride, uintptr_t input_end) {
  const auto address = reinterpret_cast<uintptr_t>(own_row);
  const auto early = static_cast<uint32_t>(address % 16);
  // No copy may reach past the input's end, even with bytes that it does not read.
  const bool copies =
      dim_stride == 1 && __all_sync(kWholeWarp, (address + 2 * dim + 15) / 16 * 16 <= input_end);
  const auto have_room = [&](uint32_t bytes) {
    return copies && __all_sync(kWholeWarp, dim + bytes / 2 <= Tile::kDim);
  };
  // Copies of 8 bytes cost less than moving the rows would.
  if (copies && __reduce_or_sync(kWholeWarp, early) == 8)
    return copy_rows_by<8, Count>(tile, first_row, own_row, dim), 0;
  if (have_room(early)) return copy_rows_by<16, Count>(tile, first_row, own_row, dim), early;
  if (have_room(early % 4)) return copy_rows_by<4, Count>(tile, first_row, own_row, dim), early % 4;
  gather_rows<Count>(tile, first_row, own_row, dim, dim_stride);
  return 0;
}

// The 16 bytes that start an even number of bytes into `low`, and go on in `high`.
RAPT_DEVICE uint4 bytes_from(uint32_t first, uint4 low, uint4 high) {
  uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = first & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = first & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * first); };
  return {word(0), word(1), word(2), word(3)};
}

// Moves each of the warp's rows to the start of its place, four rows at a time.
template <int Count, class Tile>
RAPT_DEVICE void realign_rows(Tile tile, int first_row, uint32_t own_bytes) {
  constexpr int kAtOnce = Tile::kBoxes == 2 ? 2 : 1;
  if (!__any_sync(kWholeWarp, own_bytes != 0)) return;
  const int lane = hint::no_hoist_thread() % 32;
#pragma unroll 1
  for (int first = 0; first < Count; first += 4) {
    const int row = first + lane / 8;
    const uint32_t bytes = __shfl_sync(kWholeWarp, own_bytes, row);
    const uint32_t own = tile.chunk(first_row + row, lane % 8);
    const uint32_t next = tile.chunk(first_row + row, lane % 8 + 1);
#pragma unroll
    for (int first_box = 0; first_box < Tile::kBoxes; first_box += kAtOnce) {
      uint4 moved[kAtOnce];
#pragma unroll
      for (int box = first_box; box < first_box + kAtOnce; ++box) {
        const bool last = box == Tile::kBoxes - 1 && lane % 8 == 7;
        moved[box - first_box] =
            bytes_from(bytes, ptx::load_shared(own + box * Tile::kBoxBytes),
                       last ? uint4{} : ptx::load_shared(next + box * Tile::kBoxBytes));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        ptx::store_shared(own + (first_box + i) * Tile::kBoxBytes, moved[i]);
    }
  }
}

// A warp's part of a stage. K and V share the code where their tiles have the same width.
template <class Stage, int Stages>
class NarrowLoader {
  using KeyTile = typename Stage::KeyTile;
  static constexpr int kEach = KeyTile::kRows / kWarps;

 public:
  static RAPT_DEVICE void load(const DecodeJob& decode, const core::WorkTile& work, uint32_t stages,
                               int stage, int tile) {
    const core::Problem& problem = decode.job.problem;
    const KeyRow row(decode.job, work,
                     uint32_t(tile) * KeyTile::kRows + first_row() + lane_id() % kEach);
    for_keys_and_values(Stage(stages, stage), [&](auto to, int is_v) {
      const core::View& view = is_v ? problem.v : problem.k;
      early_bytes(stage, is_v) = load_narrow_rows<kEach>(
          to, first_row(), row.in(view, work), is_v ? problem.v_dim : problem.qk_dim,
          view.dim_stride, is_v ? decode.ends.v : decode.ends.k);
    });
  }

  // Once the warp's copies have arrived.
  static RAPT_DEVICE void realign(uint32_t stages, int stage) {
    __syncwarp();
    for_keys_and_values(Stage(stages, stage), [&](auto tile, int is_v) {
      realign_rows<kEach>(tile, first_row(), early_bytes(stage, is_v));
    });
  }

 private:
  static RAPT_DEVICE int first_row() { return hint::no_hoist_thread() / 32 * kEach; }

  static RAPT_DEVICE uint8_t& early_bytes(int stage, int is_v) {
    __shared__ uint8_t bytes[Stages][2][kThreads];
    return bytes[stage][is_v][hint::no_hoist_thread()];
  }

  template <class Visit>
  static RAPT_DEVICE void for_keys_and_values(const Stage& stage, Visit visit) {
    if constexpr (std::is_same_v<KeyTile, typename Stage::ValueTile>) {
#pragma unroll 1
      for (int is_v = 0; is_v < 2; ++is_v) visit(is_v ? stage.values : stage.keys, is_v);
    } else {
      visit(stage.keys, 0);
      visit(stage.values, 1);
    }
  }
};

}  // namespace rapt::cuda::decode
