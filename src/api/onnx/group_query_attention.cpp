#include "api/onnx/group_query_attention.hpp"

#include "api/validate/lengths.hpp"
#include "api/validate/rotary_tables.hpp"
#include "api/validate/sizes.hpp"
#include "api/validate/window.hpp"

namespace rapt::api::onnx {

GroupQueryAttention::GroupQueryAttention(const rapt_group_query_attention_args& args)
    : args_(args),
      query_({"query"}, args.query),
      key_({"key"}, args.key),
      value_({"value"}, args.value),
      past_key_({"past_key"}, args.past_key),
      past_value_({"past_value"}, args.past_value),
      seqlens_k_({"seqlens_k"}, args.seqlens_k),
      cos_cache_({"cos_cache"}, args.cos_cache),
      sin_cache_({"sin_cache"}, args.sin_cache),
      position_ids_({"position_ids"}, args.position_ids),
      attention_bias_({"attention_bias"}, args.attention_bias),
      head_sink_({"head_sink"}, args.head_sink),
      query_seqlens_({"query_seqlens"}, args.query_seqlens),
      k_scale_({"k_scale"}, args.k_scale),
      v_scale_({"v_scale"}, args.v_scale),
      q_norm_weight_({"q_norm_weight"}, args.q_norm_weight),
      k_norm_weight_({"k_norm_weight"}, args.k_norm_weight),
      output_({"output"}, args.output),
      present_key_({"present_key"}, args.present_key),
      present_value_({"present_value"}, args.present_value) {
  read_operands();
  check_rows(query_, queries_.extents);
  norm().check(query_, queries_.extents.dim);
  read_cache();
  read_lengths();
  if (args.do_rotary == 1) read_rotary();
  read_scores();
}

void GroupQueryAttention::read_operands() {
  const int64_t heads = args_.num_heads;
  const int64_t kv_heads = args_.kv_num_heads;
  check_head_counts(heads, kv_heads);
  query_.require_given();
  query_.require_float();
  if (!key_) {
    value_.require_absent("without key, where query is the packed QKV");
    const Heads packed =
        heads_of_hidden(query_, heads + 2 * kv_heads, "num_heads + 2 * kv_num_heads");
    queries_ = packed.some_heads(0, heads);
    keys_ = packed.some_heads(heads, kv_heads);
    values_ = packed.some_heads(heads + kv_heads, kv_heads);
    return;
  }

  value_.require_given(" with key");
  queries_ = heads_of_hidden(query_, heads, "num_heads");
  // No new keys at all stands for a cache that another node has filled.
  const Extents& q = queries_.extents;
  const int64_t tokens = past_key_ && key_.rank() == 3 && key_.extent(1) == 0 ? 0 : q.tokens;
  for (const Tensor* operand : {&key_, &value_}) {
    operand->require_type_of(query_);
    operand->require_shape({3, {q.outer, tokens, kv_heads * q.dim}}, "(B, S, kv_num_heads * D)");
  }
  keys_ = heads_of_hidden(key_, kv_heads, "kv_num_heads");
  values_ = heads_of_hidden(value_, kv_heads, "kv_num_heads");
}

void GroupQueryAttention::read_cache() {
  formats_ = {{query_, past_key_, past_value_, k_scale_, v_scale_},
              args_.kv_num_heads,
              queries_.extents.dim};
  const Heads stored = keys_.some_dims(0, formats_.stored_dim());
  check_past(past_key_, past_value_, stored, stored);
  if (past_key_) past_tokens_ = past_key_.extent(2);

  const int64_t total = args_.total_sequence_length;
  if (total < keys_.extents.tokens || total > core::kMaxTokens)
    bad_value("total_sequence_length is ", total, "; it needs to be from ", keys_.extents.tokens,
              ", the number of new keys, to 2^31 - 1");
  step_.capacity = static_cast<int32_t>(core::greater(total, past_tokens_));
  step_.past_tokens = static_cast<int32_t>(past_tokens_);
  step_.kv_heads = keys_.extents.tokens > 0 ? static_cast<int32_t>(keys_.extents.heads) : 0;
}

void GroupQueryAttention::read_lengths() {
  step_.batch = static_cast<int32_t>(queries_.extents.outer);
  step_.tokens = static_cast<int32_t>(queries_.extents.tokens);
  step_.valid_tokens = per_sequence(query_seqlens_, step_.batch);
  step_.first_prompt = !query_seqlens_ && args_.total_sequence_length == step_.tokens;
  seqlens_k_.require_given();
  seqlens_k_.require_integer();

  // Exporters add axes of one element, as in (B, 1).
  int32_t long_axis = 0;
  Shape wanted{core::clamp(seqlens_k_.rank(), 1, kMaxRank), {1, 1, 1, 1}};
  for (int32_t axis = core::lesser(seqlens_k_.rank(), kMaxRank) - 1; axis >= 0; --axis) {
    if (seqlens_k_.extent(axis) != 1) long_axis = axis;
  }
  wanted.extents[long_axis] = step_.batch;
  seqlens_k_.require_shape(wanted, "(B,), with any axes of one element beside it");
  step_.last_keys = seqlens_k_.integers();
  step_.last_keys.stride = seqlens_k_.stride(long_axis);
}

void GroupQueryAttention::read_rotary() {
  for (const Tensor* table : {&cos_cache_, &sin_cache_}) table->require_given(" with do_rotary");
  core::Rotary& rotary = step_.rotary;
  rotary = rotary_tables(cos_cache_, sin_cache_, query_, queries_.extents.dim);
  rotary.interleaved = args_.rotary_interleaved == 1;
  step_.q_heads = static_cast<int32_t>(queries_.extents.heads);
  if (!position_ids_) return;

  position_ids_.require_integer();
  if (position_ids_.rank() != 2 || position_ids_.extent(0) != step_.batch ||
      position_ids_.extent(1) < step_.tokens)
    bad_value(position_ids_.has_shape(),
              "; it needs (B, S) = ", Shape{2, {step_.batch, step_.tokens}});
  rotary.ids = position_ids_.integers();
  rotary.ids.stride = 1;
  rotary.ids_sequence_stride = position_ids_.stride(0);
  rotary.ids_token_stride = position_ids_.stride(1);
  rotary.ids_give_start = step_.first_prompt;
}

void GroupQueryAttention::read_scores() {
  factors_ = {args_.scale != 0 ? args_.scale : default_scale(queries_.extents.dim), args_.softcap,
              query_.element()};
  if (args_.local_window_size < -1 || (args_.bidirectional != 0 && args_.local_window_size > 0))
    bad_value("local_window_size is ", args_.local_window_size,
              "; it needs -1 for none, or with causal attention 1 or more");
  if (attention_bias_) {
    attention_bias_.require_float();
    attention_bias_.require_rank(kMaxRank, "(B or 1, num_heads or 1, S, total_sequence_length)");
    check_mask(attention_bias_, queries_.extents);
    step_.bias_keys =
        static_cast<int32_t>(core::lesser<int64_t>(attention_bias_.extent(3), core::kMaxTokens));
  }
  if (head_sink_) {
    head_sink_.require_float();
    head_sink_.require_shape({1, {args_.num_heads}}, "(num_heads,)");
  }
}

QkNorm GroupQueryAttention::norm() const {
  return {q_norm_weight_, k_norm_weight_, args_.q_norm_epsilon, args_.k_norm_epsilon};
}

OutputSpec GroupQueryAttention::output_spec() const {
  return {query_.dtype(), queries_.extents, true};
}

OutputSpec GroupQueryAttention::cache_spec() const {
  return {formats_.dtype(),
          {step_.batch, args_.kv_num_heads, step_.capacity, formats_.stored_dim()}};
}

rapt_onnx_shapes GroupQueryAttention::shapes() const {
  const rapt_onnx_shape cache = cache_spec().shape();
  return {sizeof(rapt_onnx_shapes), {output_spec().shape(), cache, cache, {}}};
}

// Gives the cache that new tokens go into, which by then holds the past.
Heads GroupQueryAttention::plan_cache(Steps& steps, const Tensor& past,
                                      const Tensor& present) const {
  if (!present && past && step_.kv_heads == 0 && past_tokens_ == step_.capacity)
    return formats_.as_stored(heads_of(past));
  const OutputSpec spec = cache_spec();
  const Heads cache = present ? formats_.as_stored(spec.heads_of(present))
                              : steps.scratch(formats_.element(), spec.extents);
  if (same_view(past, present)) return cache;
  if (past) steps.copy(formats_.as_stored(heads_of(past)), cache.some_tokens(0, past_tokens_));
  steps.zero(cache.some_tokens(past_tokens_, step_.capacity - past_tokens_));
  return cache;
}

void GroupQueryAttention::plan(Steps& steps) const {
  std::optional<Heads> output;
  if (output_) output = output_spec().heads_of(output_);
  Heads new_q = queries_;
  Heads new_k = keys_;
  norm().plan(steps, new_q, new_k);
  const Heads q = step_.q_heads > 0 ? steps.scratch(query_.element(), new_q.extents) : new_q;
  const Heads k = plan_cache(steps, past_key_, present_key_);
  const Heads v = plan_cache(steps, past_value_, present_value_);
  steps.attend(q, k, v.some_dims(0, q.extents.dim), output);

  core::Problem& problem = steps.problem;
  core::RotaryAppend& step = steps.rotary_append.emplace(step_);
  step.q = {new_q.view, q.view, problem.qk_dim};
  step.k = {new_k.view, k.view, problem.qk_dim};
  step.v = {values_.view, v.view, problem.qk_dim};
  step.q_lens = static_cast<int32_t*>(steps.scratch(int64_t{2} * step.batch, sizeof(int32_t)));
  step.kv_lens = step.q_lens + step.batch;
  problem.keys.lens = {step.kv_lens, 1, false};
  // A lone token is never padding, and the fastest decode kernels take no query lengths.
  if (step.tokens > 1 || query_seqlens_) problem.queries.lens = {step.q_lens, 1, false};
  if (head_sink_ || args_.smooth_softmax == 1) {
    step.sink_count = problem.q_heads;
    step.sinks = static_cast<float*>(steps.scratch(step.sink_count, sizeof(float)));
    if (head_sink_)
      step.given_sinks = {head_sink_.data(), 0, head_sink_.stride(0), 0, 0, head_sink_.element()};
    problem.sinks = {step.sinks, 0, 1};
  }

  const Window window{args_.local_window_size > 0 ? args_.local_window_size - 1 : -1,
                      args_.bidirectional == 0 ? 0 : -1};
  window.apply_to(problem);
  factors_.apply_to(problem);
  if (formats_.quantized()) plan_quantized(steps, step, k, v);
  if (attention_bias_) steps.mask(attention_bias_);
}

void GroupQueryAttention::plan_quantized(Steps& steps, core::RotaryAppend& step, const Heads& k,
                                         const Heads& v) const {
  if (step.kv_heads == 0) {
    step.k.to = step.v.to = step.q.to;  // nothing goes there, but the step takes its type from them
    return formats_.read(steps, k, v);
  }
  const auto [new_k, new_v] = formats_.stage(steps, step, keys_.extents, k, v);
  // ONNX Runtime's GPU kernel lets a first prompt see its keys and values before they are rounded.
  if (!step.first_prompt || device().kind == RAPT_CPU) return formats_.read(steps, k, v);
  steps.problem.k = {new_k.view, {}};
  steps.problem.v = {new_v.view, {}};
  steps.problem.keys.capacity = step.tokens;
}

void GroupQueryAttention::check_memory(const core::Launch& launch) const {
  output_.require_given();
  for (const Tensor* past : {&past_key_, &past_value_}) {
    if (*past) past->require_device_of(query_);
  }
  footprint().require_usable();
  check_values(launch);
}

void GroupQueryAttention::check_values(const core::Launch& launch) const {
  HostIntegers host(launch);
  if (!host.readable()) return;
  core::RotaryAppend step = step_;
  core::Rotary& rotary = step.rotary;
  step.last_keys.data = host.read(seqlens_k_).data;
  step.valid_tokens = host.read(query_seqlens_);
  if (rotary.ids) rotary.ids.data = host.read(position_ids_).data;

  const int64_t room = step.first_prompt ? step.tokens : step.capacity;
  for (int32_t index = 0; index < step.batch; ++index) {
    const Name name{"seqlens_k", index};
    const int64_t last = step.last_keys[index];
    const auto [keys, fault] = core::find_new_keys(step, index);
    if (fault == core::LengthFault::last_key)
      bad_value(name, " is ", last, "; it needs to be from 0 to ", room - 1,
                ", one less than the sequence's past and new tokens");
    if (fault == core::LengthFault::valid_tokens)
      bad_value(Name{"query_seqlens", index}, " is ", step.valid_tokens[index],
                "; it needs to be from 0 to ", core::lesser(step.tokens, keys.end));
    if (fault == core::LengthFault::short_past)
      bad_value(name, " is ", last, ", which needs ", step.kv_heads > 0 ? keys.begin : keys.end,
                " past tokens; past_key holds ", past_tokens_);
    if (fault == core::LengthFault::short_bias)
      bad_value(attention_bias_.has_shape(), "; it needs a last extent of at least ", keys.end,
                ", since ", name, " is ", last);
    for (int32_t token = 0; rotary.pairs > 0 && token < keys.size(); ++token) {
      const int64_t position = core::find_position(rotary, index, token, keys.begin + token);
      if (!rotary.covers(position))
        bad_value(rotary.ids ? "position_ids" : "seqlens_k", " gives token ", token,
                  " of sequence ", index, " position ", position, "; it needs one from 0 to ",
                  rotary.positions - 1, ", the rows of cos_cache");
    }
  }
}

}  // namespace rapt::api::onnx
