// An append that, in the same pass, rotates its keys and their queries and states the new lengths.
#pragma once

#include "core/rotary.hpp"

namespace rapt::core {

struct CacheStep : MovedHeads {
  Append append;             // says where the tokens are and go
  Tokens queries;            // dense, or packed with prefix sums
  Integers first_positions;  // optional; else the tokens that each sequence holds
  bool queries_at_first_position = false;
  int32_t* new_lens = nullptr;  // optional
  int64_t new_lens_stride = 0;

  RAPT_SHARED int64_t rows() const {
    return greater(append.rows(), rows_of(queries, append.batch));
  }
  RAPT_SHARED int32_t stated() const { return new_lens != nullptr ? append.batch : 0; }
};

// That of a sequence's first new token, not yet clamped to the tables.
RAPT_SHARED int64_t first_position(const CacheStep& step, int32_t sequence) {
  return step.first_positions ? lesser(step.first_positions[sequence], kOpenWindow)
                              : find_extent(step.append.held, sequence, 0).length;
}

RAPT_SHARED void state(const CacheStep& step, int32_t sequence) {
  const Append& append = step.append;
  const int64_t length = int64_t{find_extent(append.held, sequence, 0).length} +
                         find_extent(append.fresh, sequence, 0).length;
  step.new_lens[sequence * step.new_lens_stride] =
      static_cast<int32_t>(lesser(length, append.held.capacity));
}

RAPT_SHARED HeadMove find_head(const CacheStep& step, int64_t row, int64_t head) {
  const bool is_query = head < step.q_heads;
  const FreshToken token =
      find_fresh(is_query ? step.queries : step.append.fresh, step.append.batch, row);
  const Move move =
      is_query ? Move{token.place, token.place, token.valid} : find_move(step.append, token);
  if (!move.valid) return {};
  const int64_t advance = is_query && step.queries_at_first_position ? 0 : token.index;
  return move_head(step, head, move.from, move.to, first_position(step, token.sequence) + advance);
}

}  // namespace rapt::core
