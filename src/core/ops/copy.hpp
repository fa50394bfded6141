// Copies between strided tensors, which may change the element type.
#pragma once

#include "core/problem.hpp"

namespace rapt::core {

struct Copy {
  enum class Source : uint8_t { floats, signed_integers, unsigned_integers, zeros };

  View from;  // of integers, only the address and the strides count
  View to;
  int64_t outer = 0;
  int64_t heads = 0;
  int64_t tokens = 0;
  int64_t dim = 0;
  Integers lens;  // optional: tokens past these are left out
  Source source = Source::floats;
  int32_t integer_bytes = 0;

  RAPT_SHARED int64_t rows() const { return outer * heads * tokens; }
  RAPT_SHARED bool same_type() const {
    return source == Source::floats && from.element == to.element;
  }
};

// Copies that can run in any order, so that a GPU needs one launch for all.
struct Copies {
  static constexpr int32_t kMost = 10;
  Copy each[kMost];  // NOLINT(modernize-avoid-c-arrays): device code indexes it
  int32_t count = 0;
};

// Element offsets into `from` and `to`.
struct CopiedRow {
  int64_t from = 0;
  int64_t to = 0;
  bool valid = false;
};

RAPT_SHARED CopiedRow find_row(const Copy& copy, int64_t row) {
  const int64_t token = row % copy.tokens;
  const int64_t head = row / copy.tokens % copy.heads;
  const int64_t outer = row / copy.tokens / copy.heads;
  return {copy.from.offset(outer, head, token), copy.to.offset(outer, head, token),
          !copy.lens || token < copy.lens[outer]};
}

template <class Signed, class Unsigned>
RAPT_SHARED double load_integer(const Copy& copy, int64_t index) {
  return copy.source == Copy::Source::signed_integers
             ? static_cast<double>(static_cast<const Signed*>(copy.from.data)[index])
             : static_cast<double>(static_cast<const Unsigned*>(copy.from.data)[index]);
}

RAPT_SHARED double load_source(const Copy& copy, int64_t index) {
  if (copy.source == Copy::Source::zeros) return 0;
  if (copy.source == Copy::Source::floats)
    return load_real<double>(copy.from.data, copy.from.element, index);
  switch (copy.integer_bytes) {
    case 1: return load_integer<std::int8_t, uint8_t>(copy, index);
    case 2: return load_integer<std::int16_t, uint16_t>(copy, index);
    case 4: return load_integer<int32_t, uint32_t>(copy, index);
    default: return load_integer<int64_t, uint64_t>(copy, index);
  }
}

RAPT_SHARED void convert_element(const Copy& copy, const CopiedRow& row, int64_t column) {
  if (bytes_of(copy.to.element) == 1) {  // a quantised cache, which keeps its format
    const auto* from = static_cast<const uint8_t*>(copy.from.data);
    static_cast<uint8_t*>(copy.to.data)[row.to + column * copy.to.dim_stride] =
        copy.source == Copy::Source::zeros ? 0 : from[row.from + column * copy.from.dim_stride];
    return;
  }
  store_real(copy.to.data, copy.to.element, row.to + column * copy.to.dim_stride,
             load_source(copy, row.from + column * copy.from.dim_stride));
}

}  // namespace rapt::core
