// The sizes of a problem, whichever front end states it.
#pragma once

#include "api/validate/layout.hpp"

namespace rapt::api {

// Times the most splits and the bytes of the widest row, this is still well inside 64 bits.
inline constexpr double kMostRows = 0x1p40;

// Extents of 0 count as 1, since strides are worked out from the others all the same.
inline double nominal_count(std::initializer_list<int64_t> extents) {
  double count = 1;
  for (const int64_t extent : extents)
    count *= static_cast<double>(core::greater<int64_t>(extent, 1));
  return count;
}

inline void check_rows(const Tensor& q, const Extents& extents) {
  if (nominal_count({extents.outer, extents.heads, extents.tokens}) > kMostRows)
    bad_value(q.has_shape(), "; it needs at most 2^40 rows, of all its heads together");
}

// Schedules count their steps in 64 bits. Other keys' capacity says little of their lengths.
inline void check_pairs(const core::Problem& problem) {
  if (problem.keys.storage != core::Storage::dense) return;
  const int64_t rows = problem.query_capacity() * problem.q_heads;
  if (nominal_count({rows, problem.keys.capacity}) > 0x1p62)
    bad_value("the queries have ", rows, " rows, over ", problem.keys.capacity,
              " keys each; a call needs at most 2^62 pairs of them");
}

inline void check_groups(const Tensor& q, int64_t q_heads, const Tensor& k, int64_t kv_heads) {
  if (kv_heads == 0 ? q_heads != 0 : q_heads % kv_heads != 0)
    bad_value(k.has_shape(), ", with ", kv_heads,
              " heads; it needs a number of heads that divides the ", q_heads, " of ", q.name());
}

// No heads is no work. Said as no sequences, it spares every kernel a division by zero.
inline void restate_if_headless(core::Problem& problem) {
  if (problem.q_heads > 0) return;
  problem.batch = 0;
  problem.q_heads = problem.kv_heads = 1;
}

inline bool has_rows(const core::Problem& problem) {
  return problem.batch > 0 && problem.queries.capacity > 0;
}

}  // namespace rapt::api
