// Where TensorScatter puts each row. A row is all that follows the sequence axis.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define RAPT_ORT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RAPT_ORT_HOST_DEVICE
#endif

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
  int32_t nan_byte;  // an element made of these is NaN; -1 if the type has no NaN

  [[nodiscard]] RAPT_ORT_HOST_DEVICE int64_t rows() const { return batch * runs * tokens; }
  [[nodiscard]] RAPT_ORT_HOST_DEVICE int64_t start_of(int64_t entry) const {
    return write_indices == nullptr ? 0 : write_indices[entry];
  }
  [[nodiscard]] RAPT_ORT_HOST_DEVICE bool fits(int64_t start) const {
    return circular || (start >= 0 && start <= capacity - tokens);
  }

  // Moves `bytes` bytes from `column` on of a row of the update, through copy(to, from). An entry
  // whose update does not fit becomes NaN all over, so that attention shows it at any length.
  template <class Copy>
  RAPT_ORT_HOST_DEVICE void move(int64_t row, int64_t column, int64_t bytes,
                                 const Copy& copy) const {
    const int64_t run = row / tokens;
    const int64_t token = row % tokens;
    const int64_t start = start_of(run / runs);
    char* first = cache + run * capacity * row_bytes + column;
    if (fits(start)) {
      const int64_t place =
          circular ? (start % capacity + capacity + token) % capacity : start + token;
      copy(first + place * row_bytes, update + row * row_bytes + column);
      return;
    }
    for (int64_t place = token; nan_byte >= 0 && place < capacity; place += tokens) {
      for (int64_t byte = 0; byte < bytes; ++byte)
        first[place * row_bytes + byte] = static_cast<char>(nan_byte);
    }
  }
};

struct CopyBytes {
  int64_t bytes;

  RAPT_ORT_HOST_DEVICE void operator()(char* to, const char* from) const {
    std::memcpy(to, from, bytes);
  }
};

inline void scatter_on_host(const Scatter& scatter) {
  for (int64_t row = 0; row < scatter.rows(); ++row)
    scatter.move(row, 0, scatter.row_bytes, CopyBytes{scatter.row_bytes});
}

}  // namespace rapt::ort
