// All that GroupQueryAttention does before it attends, in one pass: it rotates the new queries and
// keys, appends keys and values to the cache, and states the lengths and sinks as a Problem has
// them. Whatever the lengths and positions hold, everything here stays inside the buffers, and a
// sequence with a bad one gets a bad length.
#pragma once

#include "core/ops/rotary.hpp"

namespace rapt::core {

struct RotaryAppend : MovedHeads {
  int32_t batch = 0;
  int32_t tokens = 0;  // new ones in each sequence, padding included
  int32_t capacity = 0;
  int32_t past_tokens = 0;
  int32_t bias_keys = kMaxTokens;  // how many keys the bias covers
  bool first_prompt = false;       // no sequence has a past
  bool staged = false;    // keys and values stay in their places, to be quantised from there
  Integers last_keys;     // the index of each sequence's last key, new ones included
  Integers valid_tokens;  // optional: how many of the new tokens are not padding

  int32_t* q_lens = nullptr;
  int32_t* kv_lens = nullptr;
  int32_t sink_count = 0;
  View given_sinks;  // along its heads; without data, each sink is 0
  float* sinks = nullptr;

  RAPT_SHARED int64_t rows() const { return int64_t{batch} * tokens; }
  RAPT_SHARED static int32_t batch_of_sums() { return 0; }
  RAPT_SHARED int32_t stated() const { return greater(batch, sink_count); }
};

enum class LengthFault : uint8_t { none, last_key, valid_tokens, short_past, short_bias };

// The places in the cache that a sequence's new tokens take.
struct NewKeys {
  Range keys;
  LengthFault fault = LengthFault::none;
};

RAPT_SHARED NewKeys find_new_keys(const RotaryAppend& step, int32_t sequence) {
  int64_t last = step.last_keys[sequence];
  // ONNX Runtime also takes a first prompt's length for the index of its last key.
  if (step.first_prompt && last == step.tokens) --last;
  if (last < 0 || last >= (step.first_prompt ? step.tokens : step.capacity))
    return {{}, LengthFault::last_key};
  const auto end = static_cast<int32_t>(last + 1);
  const int32_t most = lesser(step.tokens, end);
  const int64_t count = step.valid_tokens ? step.valid_tokens[sequence] : most;
  if (count < 0 || count > most) return {{end - most, end}, LengthFault::valid_tokens};
  const Range keys{end - static_cast<int32_t>(count), end};
  if ((step.kv_heads > 0 ? keys.begin : end) > step.past_tokens)
    return {keys, LengthFault::short_past};
  return {keys, end > step.bias_keys ? LengthFault::short_bias : LengthFault::none};
}

// The tables may lack it.
RAPT_SHARED int64_t find_position(const Rotary& rotary, int32_t sequence, int32_t token,
                                  int32_t key) {
  if (!rotary.ids) return key;
  if (rotary.ids_give_start) return lesser(rotary.ids[0], kOpenWindow) + token;
  return rotary.ids[sequence * rotary.ids_sequence_stride + token * rotary.ids_token_stride];
}

RAPT_SHARED bool sums_are_sound(const RotaryAppend& /*step*/, ThreadSlice /*thread*/) {
  return true;
}

// Whether this thread finds nothing in a sequence that the host would refuse.
RAPT_SHARED bool is_legal(const RotaryAppend& step, int32_t sequence, bool /*sorted*/,
                          ThreadSlice thread) {
  if (sequence >= step.batch) return true;
  const auto [keys, fault] = find_new_keys(step, sequence);
  if (fault != LengthFault::none) return false;
  const Rotary& rotary = step.rotary;
  if (!rotary.ids || rotary.ids_give_start)
    return rotary.covers(find_position(rotary, sequence, 0, keys.begin), keys.size());
  bool covered = true;
  for (int64_t token = thread.index; token < keys.size(); token += thread.count)
    covered &= rotary.covers(find_position(rotary, sequence, static_cast<int32_t>(token), 0));
  return covered;
}

// Writes the lengths and sinks. Called for each index below stated(), with what is_legal gave on
// every thread.
RAPT_SHARED void state(const RotaryAppend& step, int32_t index, bool /*sorted*/, bool legal) {
  if (index < step.batch) {
    const Range keys = find_new_keys(step, index).keys;
    step.q_lens[index] = legal ? keys.size() : step.tokens;
    step.kv_lens[index] = legal ? keys.end : kBadLength;
  }
  if (index < step.sink_count) {
    const View& given = step.given_sinks;
    step.sinks[index] = given.data == nullptr ? 0
                                              : load_real<float>(given.data, given.element,
                                                                 index * given.head_stride);
  }
}

RAPT_SHARED Move find_move(const RotaryAppend& step, int64_t row, bool /*sorted*/) {
  const auto sequence = static_cast<int32_t>(row / step.tokens);
  const auto token = static_cast<int32_t>(row % step.tokens);
  const auto [keys, fault] = find_new_keys(step, sequence);
  if (fault != LengthFault::none || token >= keys.size()) return {};
  return {{sequence, token}, {sequence, keys.begin + token}, true, sequence};
}

RAPT_SHARED HeadMove find_head(const RotaryAppend& step, int64_t row, int64_t head, bool sorted) {
  const Move move = find_move(step, row, sorted);
  if (!move.valid) return {};
  return move_head(step, head, move.from, step.staged ? move.from : move.to,
                   find_position(step.rotary, move.sequence, static_cast<int32_t>(move.from.token),
                                 static_cast<int32_t>(move.to.token)));
}

}  // namespace rapt::core
