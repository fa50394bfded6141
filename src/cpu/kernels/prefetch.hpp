// Fetching rows into a cache while the arithmetic runs.
#pragma once

#include "cpu/kernels/rows.hpp"
#include "cpu/routines.hpp"

namespace rapt::cpu {

// Calls body(the locality to give __builtin_prefetch, as a constant).
template <class S, class Body>
RAPT_SHARED void with_locality(bool fills_first_level, const Body& body) {
  if (S::kIsWide && fills_first_level) return body(std::integral_constant<int, 3>{});
  body(std::integral_constant<int, 2>{});
}

// Rows that will be needed soon. Prefetching all at once would stall, so a product prefetches a few
// in each of its pauses.
template <class S>
class RowsAhead {
 public:
  explicit RowsAhead(Reading reading) : fills_first_level_(reading.fills_first_level) {}

  // Adds `some` of `rows`, which are rows of `view`.
  RAPT_SHARED void add(const core::View& view, int32_t dims, const RowAddress* rows, Range some) {
    if (view.dim_stride != 1 || some.empty()) return;
    lists_[count_++] = {rows + some.begin, some.size(), 0, dims * core::bytes_of(view.element)};
  }

  RAPT_SHARED void spread_over(int32_t pauses) {
    for (List* list = lists_; list < lists_ + count_; ++list)
      list->per_pause = ceil_div(list->left, greater(pauses, 1));
  }

  RAPT_SHARED void prefetch_some() {
    for (List* list = lists_; list < lists_ + count_; ++list) {
      const int32_t taken = lesser(list->per_pause, list->left);
      list->left -= taken;
      with_locality<S>(fills_first_level_, [=](auto locality) RAPT_INLINED {
        for (const RowAddress* end = list->next + taken; list->next < end; ++list->next)
          for (int64_t line = 0; line < list->bytes; line += kCacheLine)
            __builtin_prefetch(*list->next + line, 0, locality.value);
      });
    }
  }

 private:
  struct List {
    const RowAddress* next;
    int32_t left;
    int32_t per_pause;
    int32_t bytes;
  };

  List lists_[4];
  int32_t count_ = 0;
  bool fills_first_level_;
};

}  // namespace rapt::cpu
