// Fetching rows into the second-level cache while the arithmetic runs.
#pragma once

#include "cpu/routines.hpp"
#include "cpu/tile/rows.hpp"

namespace rapt::cpu {

// Rows that will be needed soon. Asking for all at once would stall, so a product asks for a few
// before each of its turns.
class RowsAhead {
 public:
  // Adds `some` of `rows`, which are rows of `view`.
  RAPT_SHARED void add(const core::View& view, int32_t dims, const RowAddress* rows, Range some) {
    if (view.dim_stride != 1 || some.empty()) return;
    lists_[count_++] = {rows + some.begin, some.size(), 0, dims * core::bytes_of(view.element)};
  }

  RAPT_SHARED void spread_over(int32_t turns) {
    for (List* list = lists_; list < lists_ + count_; ++list)
      list->per_turn = ceil_div(list->left, greater(turns, 1));
  }

  RAPT_SHARED void take_turn() {
    for (List* list = lists_; list < lists_ + count_; ++list) {
      const int32_t taken = lesser(list->per_turn, list->left);
      list->left -= taken;
      for (const RowAddress* end = list->next + taken; list->next < end; ++list->next)
        for (int64_t line = 0; line < list->bytes; line += kCacheLine)
          __builtin_prefetch(*list->next + line, 0, 2);
    }
  }

 private:
  struct List {
    const RowAddress* next;
    int32_t left;
    int32_t per_turn;
    int32_t bytes;
  };

  List lists_[4];
  int32_t count_ = 0;
};

}  // namespace rapt::cpu
