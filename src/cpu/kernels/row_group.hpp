// The two matrix products of decode, S = Q K^T and O += P V, with a head's dims in the SIMD lanes.
#pragma once

#include "cpu/kernels/product.hpp"
#include "cpu/kernels/streams.hpp"

namespace rapt::cpu {

// The row groups share this many rows of K or V while they are in the first-level cache.
inline constexpr int32_t kStepColumns = 16;

// The products of a few query rows of one KV head, which share each load of K and V.
template <class S>
struct RowGroup {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int kBestRows =
      kAccumulatorRegisters<S> / 4;  // their sums just fill the registers
  static constexpr int kMostRows = greater(kBestRows, 4);
  static constexpr int32_t kScoredColumns = greater(kMostStreams<S>, S::kLanes);
  static constexpr int64_t kScoreStride = row_stride<Real>(kDecodeKeys);
  static constexpr int kSteps = 4;  // of P V, for each load and store of the sums
  static constexpr int kPvKeys = kSteps * S::kPerLane;

  // One of the two products. It reads the rows at `offset` bytes from each address.
  struct Side {
    void (*multiply)(const Side&, const RowAddress* rows, int64_t offset, Range columns,
                     const Upcoming&);
    Real* scores;
    Real* matrix;  // Q, or the O accumulator
    int64_t stride;
    int64_t vectors;
    Real scale;                          // of the scores
    const Real* block_scales = nullptr;  // of one step, for BlockScaled
  };
  Side k, v;
  Side qv;  // the part of the scores that reads V, if the problem has one
  int32_t rows;

  // S = scale * Q K^T, for a multiple of kScoredColumns columns.
  template <class AnyReader, int kRows>
  static void multiply_qk(const Side& side, const RowAddress* rows, int64_t offset, Range columns,
                          const Upcoming& upcoming) {
    constexpr int kKeys = kRows == 1                              ? lesser(8, kScoredColumns)
                          : kRows * 4 <= kAccumulatorRegisters<S> ? 4
                                                                  : 2;
    constexpr int kFolded = lesser(kKeys, S::kLanes);  // while they are in registers
    const Real* queries = side.matrix;
    const int64_t stride = side.stride;
    const Real scale = side.scale;
    const int64_t depth = side.vectors;
    Upcoming ahead = upcoming;
    for (int32_t column = columns.begin; column < columns.end; column += kScoredColumns) {
      Vec products[kRows][kScoredColumns / kFolded];
#pragma GCC unroll 1
      for (int64_t first = 0; first < kScoredColumns / kFolded;
           first += kKeys / kFolded, rows += kKeys) {
        ahead.fetch<S, kKeys>();
        Vec sums[kRows][kKeys];
        multiply<S, kRows, kKeys>(
            depth,
            [=](int64_t step, int row)
                RAPT_INLINED { return S::load(queries + row * stride + step * S::kLanes); },
            [=](int64_t step, int key) RAPT_INLINED {
              return AnyReader::load(rows[key] + offset + step * AnyReader::kBytes);
            },
            [&](int row, int key, Vec sum) RAPT_INLINED { sums[row][key] = sum; });
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row)
          for (int key = 0; key < kKeys; key += kFolded)
            products[row][first + key / kFolded] = S::template fold<1, kFolded>(sums[row] + key);
      }
      Real* scores = side.scores + column;
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row)
        for (int32_t first = 0; first < kScoredColumns; first += S::kLanes)
          S::store(scores + row * kScoreStride + first,
                   S::template fold<kFolded, S::kLanes>(products[row] + first / kFolded) * scale);
    }
  }

  // O += P V, for a multiple of kPvKeys columns.
  template <class AnyReader, int kRows>
  static void multiply_pv(const Side& side, const RowAddress* rows, int64_t offset, Range columns,
                          const Upcoming& upcoming) {
    const Side local = side;  // Stores cannot alias a copy.
    Upcoming ahead = upcoming;
    for (int32_t column = columns.begin; column < columns.end; column += kPvKeys, rows += kPvKeys) {
      ahead.fetch<S, kPvKeys>();
      accumulate_pv<AnyReader, kRows>(local, rows, offset, local.scores + column / S::kPerLane);
    }
  }

 private:
  // One vector of a row of V, or of two rows in pairs.
  template <class AnyReader>
  RAPT_SHARED static Vec load_values(const RowAddress* rows, int64_t vector) {
    if constexpr (S::kPairs) {
      const int64_t bytes = vector * AnyReader::kBytes / 2;
      return S::Isa::load_pairs(rows[0] + bytes, rows[1] + bytes);
    } else {
      return AnyReader::load(rows[0] + vector * AnyReader::kBytes);
    }
  }

  // P stays in registers, so that each row of V is read from its start to its end.
  template <class AnyReader, int kRows>
  RAPT_SHARED static void accumulate_pv(const Side& side, const RowAddress* rows, int64_t offset,
                                        const Real* p) {
    Real* o_accum = side.matrix;
    Vec held[kSteps][kRows];
    RowAddress from[kPvKeys];
#pragma GCC unroll 8
    for (int key = 0; key < kPvKeys; ++key) from[key] = rows[key] + offset;
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row)
        held[step][row] = S::splat(p[row * kScoreStride + step]);
    }
#pragma GCC unroll 2
    for (int64_t vector = 0; vector < side.vectors; ++vector) {
      Vec sums[kRows];
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row)
        sums[row] = S::load(o_accum + row * side.stride + vector * S::kLanes);
#pragma GCC unroll 4
      for (int step = 0; step < kSteps; ++step) {
        const Vec value = load_values<AnyReader>(from + step * S::kPerLane, vector);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row)
          sums[row] = S::add_product(held[step][row], value, sums[row]);
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row)
        S::store(o_accum + row * side.stride + vector * S::kLanes, sums[row]);
    }
  }
};

}  // namespace rapt::cpu
