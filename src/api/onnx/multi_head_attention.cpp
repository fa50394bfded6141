#include "api/onnx/multi_head_attention.hpp"

#include "api/onnx/qk_norm.hpp"
#include "api/validate/mask_axes.hpp"
#include "api/validate/sizes.hpp"
#include "api/validate/window.hpp"

namespace rapt::api::onnx {

MultiHeadAttention::MultiHeadAttention(const rapt_multi_head_attention_args& args)
    : args_(args),
      query_({"query"}, args.query),
      key_({"key"}, args.key),
      value_({"value"}, args.value),
      bias_({"bias"}, args.bias),
      mask_({"key_padding_mask"}, args.key_padding_mask),
      attention_bias_({"attention_bias"}, args.attention_bias),
      past_key_({"past_key"}, args.past_key),
      past_value_({"past_value"}, args.past_value),
      output_({"output"}, args.output),
      present_key_({"present_key"}, args.present_key),
      present_value_({"present_value"}, args.present_value) {
  read_operands();
  read_cache();
  read_scores();
}

void MultiHeadAttention::read_operands() {
  const auto read = [&](const Tensor& operand) {
    operand.require_given();
    operand.require_float();
    operand.require_type_of(query_);
    if (operand.rank() != kMaxRank) return heads_of_hidden(operand, args_.num_heads, "num_heads");
    if (operand.extent(1) != args_.num_heads || args_.num_heads < 1)
      bad_value(operand.has_shape(), "; it needs (B, H, S, D), where H is num_heads, ",
                args_.num_heads, ", and 1 or more");
    return heads_of(operand);
  };
  queries_ = read(query_);
  keys_ = read(key_);
  values_ = read(value_);
  value_.require_rank(key_.rank(), "the rank of key");

  const Extents& q = queries_.extents;
  const Extents& k = keys_.extents;
  const Extents& v = values_.extents;
  check_rows(query_, q);
  if (k.outer != q.outer || k.dim != q.dim)
    bad_value(key_.has_shape(), "; it needs the batch size and head size of query, ", q.outer,
              " and ", q.dim);
  if (v.outer != k.outer || v.tokens != k.tokens)
    bad_value(value_.has_shape(), "; it needs the batch size and length of key, ", k.outer, " and ",
              k.tokens);
  if (!bias_) return;
  bias_.require_type_of(query_);
  bias_.require_shape({1, {q.heads * (2 * q.dim + v.dim)}}, "(H * (D + D + Dv),)");
  static_cast<void>(bias_.limited_extent(0, "an extent"));
}

void MultiHeadAttention::read_cache() {
  check_past(past_key_, past_value_, keys_, values_);
  if (past_key_) {
    for (const Tensor* past : {&past_key_, &past_value_}) past->require_type_of(query_);
    past_tokens_ = past_key_.extent(2);
  }
  const int64_t fresh = keys_.extents.tokens;
  capacity_ = past_tokens_ + fresh;
  if (args_.has_past_sequence_length != 0) {
    past_key_.require_given(" with past_sequence_length");
    capacity_ = past_tokens_;
    past_tokens_ = args_.past_sequence_length;
    if (past_tokens_ < 0 || past_tokens_ > capacity_ - fresh)
      bad_value("past_sequence_length is ", past_tokens_, "; it needs to be from 0 to ",
                capacity_ - fresh, ", the room that past_key has before the new keys");
  }
  total_tokens_ = past_tokens_ + fresh;
  if (total_tokens_ > core::kMaxTokens)
    bad_value(past_key_.has_shape(), "; together with key it needs fewer than 2^31 tokens");
}

void MultiHeadAttention::read_scores() {
  factors_ = {args_.scale != 0 ? args_.scale : default_scale(queries_.extents.dim), 0,
              query_.element()};
  if (args_.unidirectional != 0 && args_.unidirectional != 1)
    bad_value("unidirectional is ", args_.unidirectional, "; it needs 0 or 1");
  padding().check();
  if (!attention_bias_) return;
  attention_bias_.require_float();
  attention_bias_.require_rank(kMaxRank, "(B or 1, num_heads or 1, S, the past and new keys)");
  check_mask(attention_bias_, queries_.extents);
  if (attention_bias_.extent(3) != total_tokens_)
    bad_value(attention_bias_.has_shape(), "; it needs a last extent of ", total_tokens_,
              ", the number of past and new keys");
}

PaddingMask MultiHeadAttention::padding() const {
  return {mask_, queries_.extents, total_tokens_,
          args_.has_mask_filter_value != 0 ? args_.mask_filter_value : PaddingMask::kHides};
}

std::array<OutputSpec, 3> MultiHeadAttention::output_specs() const {
  const Extents& q = queries_.extents;
  const int64_t v_dim = values_.extents.dim;
  return {{{query_.dtype(), {q.outer, q.heads, q.tokens, v_dim}, true},
           {query_.dtype(), {q.outer, q.heads, capacity_, q.dim}},
           {query_.dtype(), {q.outer, q.heads, capacity_, v_dim}}}};
}

rapt_onnx_shapes MultiHeadAttention::shapes() const {
  const auto [output, keys, values] = output_specs();
  return {sizeof(rapt_onnx_shapes), {output.shape(), keys.shape(), values.shape(), {}}};
}

// Gives the past and the new tokens as one tensor. New ones that get a bias are not yet in it.
Heads MultiHeadAttention::gather(Steps& steps, const Tensor& past, const Heads& fresh,
                                 const Tensor& present, const OutputSpec& spec, bool biased) const {
  if (!present && past_tokens_ == 0 && !biased) return fresh;
  const Heads whole =
      present ? spec.heads_of(present) : steps.scratch(query_.element(), spec.extents);
  if (past && !same_view(past, present)) {
    const Heads held = heads_of(past);
    const int64_t spare = capacity_ - total_tokens_;
    steps.copy(held, whole.some_tokens(0, past_tokens_));
    steps.copy(held.some_tokens(total_tokens_, spare), whole.some_tokens(total_tokens_, spare));
  }
  if (!biased) steps.copy(fresh, whole.some_tokens(past_tokens_, fresh.extents.tokens));
  return whole.some_tokens(0, total_tokens_);
}

void MultiHeadAttention::plan(Steps& steps) const {
  const auto [output_spec, key_spec, value_spec] = output_specs();
  std::optional<Heads> output;
  if (output_) output = output_spec.heads_of(output_);
  const Heads q = bias_ ? steps.scratch(query_.element(), queries_.extents) : queries_;
  const Heads k = gather(steps, past_key_, keys_, present_key_, key_spec, biases_keys());
  const Heads v = gather(steps, past_value_, values_, present_value_, value_spec, biases_values());
  if (bias_) {
    const auto add = [&](const Heads& from, const Heads& to, int64_t part) {
      const int64_t first = part * q.extents.heads * q.extents.dim;
      return weighted_rows(from, to, bias_, first, from.extents.dim);
    };
    core::BiasAdd step{add(queries_, q, 0), {}, {}};
    const int64_t fresh = keys_.extents.tokens;
    if (biases_keys()) step.k = add(keys_, k.some_tokens(past_tokens_, fresh), 1);
    if (biases_values()) step.v = add(values_, v.some_tokens(past_tokens_, fresh), 2);
    steps.before_append.emplace_back(step);
  }

  steps.attend(q, k, v, output);
  core::Problem& problem = steps.problem;
  factors_.apply_to(problem);
  padding().plan(steps, attention_bias_);
  if (args_.unidirectional == 0 || q.extents.tokens == 1) return;
  problem.bottom_right = !problem.keys.lens;
  problem.q_offset = total_tokens_ - q.extents.tokens;
  Window{-1, 0}.apply_to(problem);
}

void MultiHeadAttention::check_memory(const core::Launch& launch) const {
  output_.require_given();
  for (const Tensor* past : {&past_key_, &past_value_}) {
    if (*past) past->require_device_of(query_);
  }
  footprint().require_usable();
  padding().check_values(launch);
}

}  // namespace rapt::api::onnx
