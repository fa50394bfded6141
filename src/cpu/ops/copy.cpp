#include <cstring>

#include "cpu/ops/rows.hpp"
#include "cpu/ops/steps.hpp"

namespace rapt::cpu {
namespace {

void copy_row(const core::Copy& copy, int64_t index) {
  const core::CopiedRow row = core::find_row(copy, index);
  if (!row.valid) return;
  const int64_t bytes = core::bytes_of(copy.to.element);
  char* to = static_cast<char*>(copy.to.data) + row.to * bytes;
  if (copy.to.dim_stride == 1 && copy.source == core::Copy::Source::zeros) {
    std::memset(to, 0, copy.dim * bytes);
  } else if (copy.to.dim_stride == 1 && copy.from.dim_stride == 1 && copy.same_type()) {
    std::memcpy(to, static_cast<const char*>(copy.from.data) + row.from * bytes, copy.dim * bytes);
  } else {
    for (int64_t column = 0; column < copy.dim; ++column) core::convert_element(copy, row, column);
  }
}

// Joins a head's tokens into long rows where they lie back to back, as those of a past do.
core::Copy with_long_rows(core::Copy copy) {
  constexpr int64_t kLongRow = 1 << 18;
  const auto back_to_back = [&](const core::View& view) {
    return view.token_stride == copy.dim * view.dim_stride;
  };
  if (!copy.lens && back_to_back(copy.from) && back_to_back(copy.to) &&
      copy.tokens * copy.dim <= kLongRow) {
    copy.dim *= copy.tokens;
    copy.tokens = 1;
  }
  return copy;
}

}  // namespace

void copy(const core::Copies& copies, const core::Launch& launch) {
  for (int32_t index = 0; index < copies.count; ++index) {
    const core::Copy each = with_long_rows(copies.each[index]);
    for_each_row(launch.threads, each.rows(), each.dim * core::bytes_of(each.to.element),
                 [&](int64_t row) { copy_row(each, row); });
  }
}

}  // namespace rapt::cpu
