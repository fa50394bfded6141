// The order in which decode reads a block's keys, and where their rows are.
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

// How far those run ahead: at most, and for rows of a given size.
template <class S>
inline constexpr int32_t kMostLeadSlots = kAlwaysPrefetches<S> ? 64 : 16;

template <class S>
RAPT_SHARED int32_t lead_slots(int64_t row_bytes) {
  constexpr int64_t kLeadBytes = 8 << 10;
  int32_t slots = kMostLeadSlots<S>;
  while (slots > 16 && slots * row_bytes > kLeadBytes) slots /= 2;
  return slots;
}

// Calls body(the count of streams, as a constant).
template <class S, class Body>
RAPT_SHARED void with_streams(Reading reading, const Body& body) {
  if (reading.streams == kFewStreams) return body(std::integral_constant<int, kFewStreams>{});
  body(std::integral_constant<int, kMostStreams<S>>{});
}

// From the order of keys to the order of slots. Spare slots repeat the last of `keys`.
template <class S, class T>
RAPT_SHARED void deal(Reading reading, T* __restrict by_key, int32_t keys, T* __restrict by_slot,
                      int32_t slots) {
  for (int32_t key = keys; key < slots; ++key) by_key[key] = by_key[keys - 1];
  with_streams<S>(reading, [=](auto streams) RAPT_INLINE_LAMBDA {
    const int64_t run = slots / streams;
    for (int64_t step = 0; step < run; ++step)
      for (int64_t stream = 0; stream < streams; ++stream)
        by_slot[step * streams + stream] = by_key[stream * run + step];
  });
}

// The rows of K or of V for each slot of a block.
template <class S>
struct SlotRows {
  int32_t slots;
  RowAddress at[kDecodeKeys + kMostLeadSlots<S>];
  int64_t scales[kDecodeKeys];

  void locate(const Job& job, const core::WorkTile& work, const core::Operand& operand,
              Range keys) {
    RowAddress by_key[kDecodeKeys];
    locate_rows<S>(*job.problem, work, operand, keys, by_key);
    deal<S>(job.reading, by_key, keys.size(), at, slots);
  }

  [[gnu::noinline]] void find_scales(const Job& job, const core::WorkTile& work,
                                     const core::Operand& operand, Range keys) {
    int64_t by_key[kDecodeKeys];
    locate_scales<S>(*job.problem, work, operand, keys, by_key);
    deal<S>(job.reading, by_key, keys.size(), scales, slots);
  }

  // Lets prefetches run on into the rows that are read next.
  void lead_into(const SlotRows& next) {
    for (int32_t slot = 0; slot < kMostLeadSlots<S>; ++slot)
      at[slots + slot] = slot < next.slots ? next.at[slot] : at[0];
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
    with_streams<S>(reading, [&](auto streams) RAPT_INLINE_LAMBDA {
      for (int first = 0; first < kCount; first += streams) {
        for (int stream = 0; stream < streams; ++stream)
          rows[first + stream] = tokens[stream] + head * head_bytes;
        if (++head == heads) head = 0, tokens += streams;
      }
    });
    return rows;
  }
};

// For each slot, some bytes of a later slot's row, wanted in a cache. Asking for many at once
// would stall, so the products ask for them as they go.
struct Upcoming {
  const RowAddress* at;
  int64_t begin;
  int64_t end;
  bool fills_first_level;

  template <class S, int kSlots>
  RAPT_SHARED void fetch() {
    with_locality<S>(fills_first_level, [&](auto locality) RAPT_INLINE_LAMBDA {
      for (int64_t line = begin; line < end; line += kCacheLine) {
#pragma GCC unroll 8
        for (int slot = 0; slot < kSlots; ++slot)
          __builtin_prefetch(at[slot] + line, 0, locality.value);
      }
    });
    at += kSlots;
  }
};

}  // namespace rapt::cpu
