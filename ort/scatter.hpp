// Where TensorScatter puts each row. A row is all that follows the sequence axis.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portable.hpp"

namespace rapt::ort {

struct Scatter {
  char* cache;
  const char* update;
  const int64_t* write_indices;  // null for zeros
  int64_t batch;
  int64_t runs;  // of tokens, in one batch entry: its heads, in a head-major cache
  int64_t tokens;
  int64_t capacity;
  int64_t row_bytes;
  bool circular;

  RAPT_SHARED int64_t rows() const { return batch * runs * tokens; }

  // The cache's row for a row of the update, or -1 if that lies outside the cache.
  RAPT_SHARED int64_t target(int64_t row) const {
    const int64_t run = row / tokens;
    const int64_t start = write_indices == nullptr ? 0 : write_indices[run / runs];
    if (circular) return run * capacity + (start % capacity + capacity + row % tokens) % capacity;
    if (start < 0 || start >= capacity - row % tokens) return -1;
    return run * capacity + start + row % tokens;
  }
};

inline void scatter_on_host(const Scatter& scatter) {
  for (int64_t row = 0; row < scatter.rows(); ++row) {
    if (const int64_t target = scatter.target(row); target >= 0)
      std::memcpy(scatter.cache + target * scatter.row_bytes,
                  scatter.update + row * scatter.row_bytes, scatter.row_bytes);
  }
}

}  // namespace rapt::ort
