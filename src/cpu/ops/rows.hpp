// Sharing out rows of work that is bound by memory.
#pragma once

#include "cpu/threads/pool.hpp"

namespace rapt::cpu {

// Calls body(row) for each row. A thread takes enough at a time to be worth waking.
template <class Body>
void for_each_row(const core::HostThreads& host, int64_t rows, int64_t row_bytes,
                  const Body& body) {
  constexpr int64_t kTaskBytes = int64_t{128} << 10;
  const int64_t task_rows = core::ceil_div(kTaskBytes, core::greater<int64_t>(row_bytes, 1));
  parallel_for(host, core::ceil_div(rows, task_rows), [&](int64_t task) {
    const int64_t end = core::lesser(rows, (task + 1) * task_rows);
    for (int64_t row = task * task_rows; row < end; ++row) body(row);
  });
}

}  // namespace rapt::cpu
