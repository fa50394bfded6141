// An append that, in the same pass, rotates its keys and their queries and states the new lengths.
#pragma once

#include "core/ops/rotary.hpp"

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
  RAPT_SHARED int32_t batch_of_sums() const {
    return append.fresh.offsets || queries.offsets ? append.batch : 0;
  }
  RAPT_SHARED int32_t stated() const { return append.batch; }
};

RAPT_SHARED bool sums_are_sound(const CacheStep& step, ThreadSlice thread) {
  return sums_are_sound(step.append.fresh, step.append.batch, thread) &&
         sums_are_sound(step.queries, step.append.batch, thread);
}

// That of a sequence's first new token, which the tables may lack.
RAPT_SHARED int64_t first_position(const CacheStep& step, int32_t sequence) {
  const Integers& firsts = step.first_positions ? step.first_positions : step.append.held.lens;
  return lesser(firsts[sequence], kOpenWindow);
}

// How many positions a sequence with sound rows takes from the tables.
RAPT_SHARED int64_t count_positions(const CacheStep& step, int32_t sequence) {
  const int64_t queries = count_fresh(step.queries, sequence);
  return greater(count_fresh(step.append.fresh, sequence),
                 step.queries_at_first_position ? lesser<int64_t>(queries, 1) : queries);
}

// Whether this thread finds nothing in a sequence that the host would refuse.
RAPT_SHARED bool is_legal(const CacheStep& step, int32_t sequence, bool sorted,
                          ThreadSlice thread) {
  return has_room(step.append, sequence, sorted, thread) &&
         has_sound_rows(step.queries, sequence, sorted) &&
         step.rotary.covers(first_position(step, sequence), count_positions(step, sequence));
}

// Called for each index below stated(). `legal` is what is_legal gave on every thread.
RAPT_SHARED void state(const CacheStep& step, int32_t sequence, bool sorted, bool legal) {
  const Append& append = step.append;
  if (!legal) mark_lost_tokens(append, sequence, sorted);
  if (step.new_lens == nullptr) return;
  step.new_lens[sequence * step.new_lens_stride] =
      legal ? static_cast<int32_t>(append.held.lens[sequence] + count_fresh(append.fresh, sequence))
            : kBadLength;
}

RAPT_SHARED HeadMove find_head(const CacheStep& step, int64_t row, int64_t head, bool sorted) {
  const bool is_query = head < step.q_heads;
  const FreshToken token =
      find_fresh(is_query ? step.queries : step.append.fresh, step.append.batch, row, sorted);
  const Move move =
      is_query ? Move{token.place, token.place, token.valid} : find_move(step.append, token);
  if (!move.valid) return {};
  const int64_t advance = is_query && step.queries_at_first_position ? 0 : token.index;
  return move_head(step, head, move.from, move.to, first_position(step, token.sequence) + advance);
}

}  // namespace rapt::core
