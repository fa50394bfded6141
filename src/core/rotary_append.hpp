// All that GroupQueryAttention does before it attends, in one pass: it rotates the new queries and
// keys, appends keys and values to the cache, and states the lengths and sinks as a Problem has
// them. Whatever the lengths and positions hold, everything here stays inside the buffers.
#pragma once

#include "core/rotary.hpp"

namespace rapt::core {

struct RotaryAppend : MovedHeads {
  int32_t batch = 0;
  int32_t tokens = 0;  // new ones in each sequence, padding included
  int32_t capacity = 0;
  Integers last_keys;     // the index of each sequence's last key, new ones included
  Integers valid_tokens;  // optional: how many of the new tokens are not padding

  int32_t* q_lens = nullptr;
  int32_t* kv_lens = nullptr;
  int32_t sink_count = 0;
  View given_sinks;  // along its heads; without data, each sink is 0
  float* sinks = nullptr;

  RAPT_SHARED int64_t rows() const { return int64_t{batch} * tokens; }
  RAPT_SHARED int32_t stated() const { return greater(batch, sink_count); }
};

// The places in the cache that a sequence's new tokens take.
RAPT_SHARED Range find_new_keys(const RotaryAppend& step, int32_t sequence) {
  const auto end = clamp<int64_t>(step.last_keys[sequence], -1, step.capacity - 1) + 1;
  const int64_t most = lesser<int64_t>(step.tokens, end);
  const auto count =
      step.valid_tokens ? clamp<int64_t>(step.valid_tokens[sequence], 0, most) : most;
  return {static_cast<int32_t>(end - count), static_cast<int32_t>(end)};
}

// Not yet clamped to the tables.
RAPT_SHARED int64_t find_position(const Rotary& rotary, int32_t sequence, int32_t token,
                                  int32_t key) {
  if (!rotary.ids) return key;
  if (rotary.ids_give_start) return lesser(rotary.ids[0], kOpenWindow) + token;
  return rotary.ids[sequence * rotary.ids_sequence_stride + token * rotary.ids_token_stride];
}

// Writes the lengths and sinks. Called for each index below stated().
RAPT_SHARED void state(const RotaryAppend& step, int32_t index) {
  if (index < step.batch) {
    const Range keys = find_new_keys(step, index);
    step.q_lens[index] = keys.size();
    step.kv_lens[index] = keys.end;
  }
  if (index < step.sink_count) {
    const View& given = step.given_sinks;
    step.sinks[index] = given.data == nullptr ? 0
                                              : load_real<float>(given.data, given.element,
                                                                 index * given.head_stride);
  }
}

RAPT_SHARED HeadMove find_head(const RotaryAppend& step, int64_t row, int64_t head) {
  const auto sequence = static_cast<int32_t>(row / step.tokens);
  const auto token = static_cast<int32_t>(row % step.tokens);
  const Range keys = find_new_keys(step, sequence);
  if (token >= keys.size()) return {};
  const int32_t key = keys.begin + token;
  return move_head(step, head, {sequence, token}, {sequence, key},
                   find_position(step.rotary, sequence, token, key));
}

}  // namespace rapt::core
