// Copies of rows that do not consist of whole 16-byte chunks: odd head sizes, and unaligned rows.
// They move pieces of 4 or 2 bytes, and touch no byte outside a row.
#pragma once

#include "cuda/collective/shared_tile.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/ptx/narrow_copy.cuh"

namespace rapt::cuda::shorts {

// A series of boxes as in a SharedTile, whose sizes are known only at run time. Only the wide
// variant leaves some out, from the third on.
template <int Span>
struct Boxes {
  uint32_t address;
  uint32_t box_bytes;
  int row_bytes;  // of all the boxes together

  RAPT_DEVICE uint32_t at(int row, uint32_t byte) const {
    return SharedTile<8, Span, 1>{address}.chunk(row, byte % Span / 16) + byte % 16 +
           byte / Span * box_bytes;
  }
};

// The rows from `first`, in groups that are `step` apart, up to `end`.
struct RowGroups {
  int first;
  int step;
  int end;
};

struct GlobalRow {
  const char* address;
  int bytes;  // 0 for a row that is not wanted
};

// The rows whose loads are in flight together. Beside an O accumulator there are registers for
// fewer.
template <int Dim, bool BesideAccum = false>
inline constexpr int kRowsInGroup = (Dim <= 128 ? 8 : 4) / (BesideAccum ? 2 : 1);

// Calls visit(index, shared address, global address, whether the row has that piece) for each of
// the lane's pieces in a group of rows.
template <int Dim, int Rows, int PieceBytes, int Span, class RowAt, class Visit>
RAPT_DEVICE void for_each_piece(Boxes<Span> boxes, int first, RowAt row_at, Visit visit) {
  constexpr int kInRow = 2 * Dim / (32 * PieceBytes);
  const int own = hint::no_hoist_thread() % 32 * PieceBytes;
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    const GlobalRow row = row_at(first + i);
#pragma unroll
    for (int n = 0; n < kInRow; ++n) {
      const int byte = own + n * 32 * PieceBytes;
      if (n * 32 * PieceBytes < 256 || byte < boxes.row_bytes)
        visit(i * kInRow + n, boxes.at(first + i, byte), row.address + byte, byte < row.bytes);
    }
  }
}

// A warp fills rows of shared memory, with zeros after each row's bytes. cp.async takes no piece of
// 2 bytes, so those pass through registers.
template <int Dim, int Rows, int Span, class RowAt>
RAPT_DEVICE void load_pieces(Boxes<Span> to, RowGroups rows, int piece_bytes, RowAt row_at) {
#pragma unroll 1
  for (int first = rows.first; first < rows.end; first += rows.step) {
    __builtin_assume(first % Rows == 0);
    if (piece_bytes == 4) {
      for_each_piece<Dim, Rows, 4>(to, first, row_at,
                                   [](int, uint32_t place, const char* from, bool wanted) {
                                     ptx::copy_word_async(place, from, wanted);
                                   });
      continue;
    }
    uint32_t pieces[Rows * Dim / 32];
    clear(pieces);
    for_each_piece<Dim, Rows, 2>(to, first, row_at,
                                 [&](int i, uint32_t, const char* from, bool wanted) {
                                   pieces[i] = ptx::load_16_if(wanted, from);
                                 });
    for_each_piece<Dim, Rows, 2>(to, first, row_at, [&](int i, uint32_t place, const char*, bool) {
      ptx::store_shared_16(place, pieces[i]);
    });
  }
}

template <int Dim, int Rows, int Span, class RowAt>
RAPT_DEVICE void store_pieces(Boxes<Span> from, int rows, RowAt row_at) {
#pragma unroll 1
  for (int first = 0; first < rows; first += Rows) {
    __builtin_assume(first % Rows == 0);
    uint32_t pieces[Rows * Dim / 32];
    clear(pieces);
    for_each_piece<Dim, Rows, 2>(
        from, first, row_at,
        [&](int i, uint32_t place, const char*, bool) { pieces[i] = ptx::load_shared_16(place); });
    for_each_piece<Dim, Rows, 2>(from, first, row_at,
                                 [&](int i, uint32_t, const char* to, bool wanted) {
                                   ptx::store_16_if(wanted, const_cast<char*>(to), pieces[i]);
                                 });
  }
}

}  // namespace rapt::cuda::shorts
