// Fetching rows into the second-level cache while the arithmetic runs.
#pragma once

#include "cpu/routines.hpp"
#include "cpu/tile/rows.hpp"

namespace rapt::cpu {

// Rows that will be needed soon. Asking for all at once would stall, so the products ask for a few
// between their blocks.
class RowsAhead {
 public:
  RAPT_SHARED void clear() { next_ = count_ = 0; }

  // Adds `count` rows of `view`, whose addresses the caller writes to the result.
  RAPT_SHARED RowAddress* add(const core::View& view, int32_t dims, int32_t count) {
    const int32_t bytes = view.dim_stride == 1 ? dims * core::bytes_of(view.element) : 0;
    for (int32_t row = 0; row < count; ++row) bytes_[count_ + row] = bytes;
    count_ += count;
    return rows_ + count_ - count;
  }

  RAPT_SHARED void spread_over(int32_t turns) { per_turn_ = ceil_div(count_, greater(turns, 1)); }

  RAPT_SHARED void take_turn() {
    for (const int32_t end = lesser(next_ + per_turn_, count_); next_ < end; ++next_)
      for (int32_t line = 0; line < bytes_[next_]; line += kCacheLine)
        __builtin_prefetch(rows_[next_] + line, 0, 2);
  }

  static constexpr int32_t kMostRows = kMostTileRows + greater(2 * kTileKeys, kMostTileRows);

 private:
  RowAddress rows_[kMostRows];
  int32_t bytes_[kMostRows];
  int32_t next_ = 0;
  int32_t count_ = 0;
  int32_t per_turn_ = 0;
};

}  // namespace rapt::cpu
