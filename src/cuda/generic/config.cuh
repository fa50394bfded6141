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
  int64_t query_rows[kTile];
  int64_t key_rows[kTile];
  int64_t value_rows[kTile];
  int64_t query_scales[kTile];  // these three only where some input is quantised
  int64_t key_scales[kTile];
  int64_t value_scales[kTile];
};

template <core::Element E>
inline constexpr int kResidentCtas = E == core::Element::f64 ? 1 : 2;

}  // namespace rapt::cuda::generic
