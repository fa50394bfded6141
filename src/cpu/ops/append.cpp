#include "cpu/ops/append.hpp"

#include <cstring>

#include "cpu/ops/rows.hpp"

namespace rapt::cpu {
namespace {

template <int64_t kBytes>
void copy_token(const core::CacheTransfer& transfer, const core::Move& move, int32_t heads) {
  const int64_t from_step = transfer.from.dim_stride * kBytes;
  const int64_t to_step = transfer.to.dim_stride * kBytes;
  for (int32_t head = 0; head < heads; ++head) {
    const char* from = static_cast<const char*>(transfer.from.data) +
                       core::key_offset(transfer.from, move.from, head) * kBytes;
    char* to = static_cast<char*>(transfer.to.data) +
               core::key_offset(transfer.to, move.to, head) * kBytes;
    if (from_step == kBytes && to_step == kBytes) {
      std::memcpy(to, from, transfer.dim * kBytes);
    } else {
      for (int32_t index = 0; index < transfer.dim; ++index)
        std::memcpy(to + index * to_step, from + index * from_step, kBytes);
    }
  }
}

}  // namespace

void append(const core::Append& append, const core::Launch& launch) {
  const int64_t bytes = core::bytes_of(append.k.from.element);
  const auto copy = bytes == 8 ? copy_token<8> : bytes == 4 ? copy_token<4> : copy_token<2>;
  const int64_t row_bytes = bytes * append.heads * (append.k.dim + append.v.dim);
  for_each_row(launch.threads, append.rows(), row_bytes, [&](int64_t row) {
    const core::Move move = core::find_move(append, row);
    if (!move.valid) return;
    for (const core::CacheTransfer* transfer : {&append.k, &append.v}) {
      if (core::is_quantized(transfer->to)) {
        for (int64_t unit = 0; unit < int64_t{append.heads} * transfer->row_blocks(); ++unit)
          core::append_block(*transfer, move, unit);
      } else if (transfer->dim > 0) {
        copy(*transfer, move, append.heads);
      }
    }
  });
}

}  // namespace rapt::cpu
