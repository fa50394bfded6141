// The tile sizes and shared memory of the kernel for the ordinary cores.
#pragma once

#include <type_traits>

#include "core/scores.hpp"

namespace rapt::cuda::generic {

inline constexpr int kThreads = 256;
inline constexpr int kTile = 64;
inline constexpr int kSlice = 32;  // columns of Q and K, or keys of V, in shared memory at a time
inline constexpr int kColumns = 128;
inline constexpr int64_t kAbsent = INT64_MIN;

template <core::Element E>
using AccumOf = std::conditional_t<E == core::Element::f64, double, float>;

// Where an input's rows of a tile are, and their scales if some input is quantised.
struct TileRows {
  int64_t data[kTile];
  int64_t scales[kTile];
};

// Rows are padded against bank conflicts.
template <class Real>
struct SharedStorage {
  union {
    struct {
      Real queries[kTile][kSlice + 4];
      Real keys[kTile][kSlice + 4];
    } operands;
    Real values[kSlice][kColumns];
  };
  Real p[kTile][kTile + 4];
  core::RowScorer<Real> scorers[kTile];
  TileRows q, qv, k, v;
  int32_t keys[kTile];  // of the key tile's rows, or core::kNoKey
};

template <core::Element E>
inline constexpr int kResidentCtas = E == core::Element::f64 ? 1 : 2;

}  // namespace rapt::cuda::generic
