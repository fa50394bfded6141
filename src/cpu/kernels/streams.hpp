// The order in which decode reads the keys of a KV block, and where their rows are. The block is
// cut into equal runs of keys, one for each memory stream. The columns of the score matrix take a
// key from each stream in turn: with 4 streams and 16 keys they are keys 0, 4, 8, 12, 1, 5, ...
#pragma once

#include "cpu/kernels/arena.hpp"
#include "cpu/kernels/prefetch.hpp"
#include "cpu/kernels/quantized_rows.hpp"
#include "cpu/routines.hpp"

namespace rapt::cpu {

inline constexpr int32_t kDecodeKeys = 1024;

// A Zen 4 or 5 reads faster with software prefetches. A Zen 3 does not.
template <class S>
inline constexpr bool kAlwaysPrefetches = S::kIsWide;

// How many columns the prefetches run ahead: at least, at most, and for rows of a given size.
inline constexpr int32_t kFewestLeadColumns = 16;
template <class S>
inline constexpr int32_t kMostLeadColumns = kAlwaysPrefetches<S> ? 64 : kFewestLeadColumns;

template <class S>
RAPT_SHARED int32_t lead_columns(int64_t row_bytes) {
  constexpr int64_t kLeadBytes = 8 << 10;
  int32_t columns = kMostLeadColumns<S>;
  while (columns > kFewestLeadColumns && columns * row_bytes > kLeadBytes) columns /= 2;
  return columns;
}

// Calls body(the count of streams, as a constant).
template <class S, class Body>
RAPT_SHARED void with_streams(Reading reading, const Body& body) {
  if (reading.streams == kFewStreams) return body(std::integral_constant<int, kFewStreams>{});
  body(std::integral_constant<int, kMostStreams<S>>{});
}

// From the order of keys to the order of columns. Padding columns repeat the last of `keys`. With
// one stream, the two arrays may be the same.
template <class S, class T>
RAPT_SHARED void interleave(Reading reading, T* by_key, int32_t keys, T* by_column,
                            int32_t columns) {
  for (int32_t key = keys; key < columns; ++key) by_key[key] = by_key[keys - 1];
  if (reading.streams == 1) {
    for (int32_t key = 0; key < columns && by_column != by_key; ++key) by_column[key] = by_key[key];
    return;
  }
  const T* __restrict from = by_key;
  T* __restrict to = by_column;
  with_streams<S>(reading, [=](auto streams) RAPT_INLINED {
    const int64_t run = columns / streams;
    for (int64_t step = 0; step < run; ++step)
      for (int64_t stream = 0; stream < streams; ++stream)
        to[step * streams + stream] = from[stream * run + step];
  });
}

// The rows of K or of V for each column of a block.
template <class S>
struct KvRows {
  int32_t columns;
  RowAddress at[kDecodeKeys + kMostLeadColumns<S>];
  int64_t scales[kDecodeKeys];

  void locate(const core::Problem& problem, Reading reading, const core::WorkTile& work,
              const core::Operand& operand, Keys keys) {
    RowAddress by_key[kDecodeKeys];
    RowAddress* found = reading.streams == 1 ? at : by_key;
    locate_rows<S>(problem, work, operand, keys, found);
    interleave<S>(reading, found, keys.size(), at, columns);
  }

  [[gnu::noinline]] void find_scales(const core::Problem& problem, Reading reading,
                                     const core::WorkTile& work, const core::Operand& operand,
                                     Keys keys) {
    int64_t by_key[kDecodeKeys];
    locate_scales<S>(problem, work, operand, keys, by_key);
    interleave<S>(reading, by_key, keys.size(), scales, columns);
  }

  // Lets prefetches run on into the rows that are read next.
  void lead_into(const KvRows& next) {
    for (int32_t column = 0; column < kMostLeadColumns<S>; ++column)
      at[columns + column] = column < next.columns ? next.at[column] : at[0];
  }
};

// Walks the rows of several KV heads as they lie in memory: in each stream, a token's heads in
// turn.
template <class S>
struct RowsInOrder {
  Reading reading;
  const RowAddress* tokens;
  int32_t heads;
  int64_t head_bytes;
  int32_t head = 0;

  template <int kCount>
  RAPT_SHARED const RowAddress* take(RowAddress (&rows)[kCount]) {
    with_streams<S>(reading, [&](auto streams) RAPT_INLINED {
      for (int first = 0; first < kCount; first += streams) {
        for (int stream = 0; stream < streams; ++stream)
          rows[first + stream] = tokens[stream] + head * head_bytes;
        if (++head == heads) head = 0, tokens += streams;
      }
    });
    return rows;
  }
};

// For each column, the bytes of a later column's row to prefetch. Many prefetches at once would
// stall, so the products issue them as they go.
struct Upcoming {
  const RowAddress* at;
  int64_t begin;
  int64_t end;
  bool fills_first_level;

  template <class S, int kColumns>
  RAPT_SHARED void fetch() {
    with_locality<S>(fills_first_level, [&](auto locality) RAPT_INLINED {
      for (int64_t line = begin; line < end; line += kCacheLine) {
#pragma GCC unroll 8
        for (int column = 0; column < kColumns; ++column)
          __builtin_prefetch(at[column] + line, 0, locality.value);
      }
    });
    at += kColumns;
  }
};

}  // namespace rapt::cpu
