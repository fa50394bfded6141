#include "api/onnx/attention.hpp"

#include "api/validate/lengths.hpp"
#include "api/validate/mask_axes.hpp"
#include "api/validate/sizes.hpp"

namespace rapt::api::onnx {
namespace {

// Of TensorProto.DataType.
enum : uint8_t { kOnnxFloat = 1, kOnnxFloat16 = 10, kOnnxDouble = 11, kOnnxBfloat16 = 16 };

// The values of qk_matmul_output_mode.
enum : uint8_t { kProducts, kCappedScores, kBiasedScores, kProbabilities };

void check_head_count(const Tensor& tensor, int64_t count, const char* name) {
  if (count != 0 && count != tensor.extent(1))
    bad_value(name, " is ", count, ", and ", tensor.has_shape(),
              "; with 4-D inputs it needs to be left out, or to be their head count");
}

}  // namespace

Attention::Attention(const rapt_onnx_attention_args& args)
    : args_(args),
      q_({"Q"}, args.q),
      k_({"K"}, args.k),
      v_({"V"}, args.v),
      mask_({"attn_mask"}, args.attn_mask),
      past_key_({"past_key"}, args.past_key),
      past_value_({"past_value"}, args.past_value),
      nonpad_({"nonpad_kv_seqlen"}, args.nonpad_kv_seqlen),
      outputs_{{{{"Y"}, args.y},
                {{"present_key"}, args.present_key},
                {{"present_value"}, args.present_value},
                {{"qk_matmul_output"}, args.qk_matmul_output}}} {
  read_operands();
  read_cache();
  read_attributes();
  if (!mask_) return;
  check_mask(mask_, queries_.extents);
  if (MaskAxes(mask_).keys() > core::greater<int64_t>(total_tokens_, 1))
    bad_value(mask_.has_shape(), "; it needs a last extent of at most ", total_tokens_,
              ", the number of past and new keys");
}

void Attention::read_operands() {
  for (const Tensor* operand : {&q_, &k_, &v_}) operand->require_given();
  q_.require_float();
  k_.require_type_of(q_);
  v_.require_float();
  if (q_.rank() == 3) {
    queries_ = heads_of_hidden(q_, args_.q_num_heads, "q_num_heads");
    keys_ = heads_of_hidden(k_, args_.kv_num_heads, "kv_num_heads");
    values_ = heads_of_hidden(v_, args_.kv_num_heads, "kv_num_heads");
  } else {
    q_.require_rank(kMaxRank, "(B, H, S, D), or (B, S, H * D)");
    queries_ = heads_of(q_);
    keys_ = heads_of(k_);
    values_ = heads_of(v_);
    check_head_count(q_, args_.q_num_heads, "q_num_heads");
    check_head_count(k_, args_.kv_num_heads, "kv_num_heads");
  }

  const Extents& q = queries_.extents;
  const Extents& k = keys_.extents;
  const Extents& v = values_.extents;
  check_rows(q_, q);
  if (k.outer != q.outer || k.dim != q.dim)
    bad_value(k_.has_shape(), "; it needs the batch size and head size of Q, ", q.outer, " and ",
              q.dim);
  check_groups(q_, q.heads, k_, k.heads);
  if (v.outer != k.outer || v.heads != k.heads || v.tokens != k.tokens)
    bad_value(v_.has_shape(), "; it needs the batch size, heads and length of K, ", k.outer, ", ",
              k.heads, " and ", k.tokens);
}

void Attention::read_cache() {
  if (past_key_ || past_value_) nonpad_.require_absent("with past_key or past_value");
  per_sequence(nonpad_, static_cast<int32_t>(queries_.extents.outer));
  check_past(past_key_, past_value_, keys_, values_);
  if (past_key_) {
    past_key_.require_type_of(k_);
    past_value_.require_type_of(v_);
    past_tokens_ = past_key_.extent(2);
  }
  total_tokens_ = past_tokens_ + keys_.extents.tokens;
  if (total_tokens_ > core::kMaxTokens)
    bad_value(past_key_.has_shape(), "; together with K it needs fewer than 2^31 tokens");
}

void Attention::read_attributes() {
  if (args_.is_causal != 0 && args_.is_causal != 1)
    bad_value("is_causal is ", args_.is_causal, "; it needs 0 or 1");
  if (args_.qk_matmul_output_mode < kProducts || args_.qk_matmul_output_mode > kProbabilities)
    bad_value("qk_matmul_output_mode is ", args_.qk_matmul_output_mode, "; it needs 0, 1, 2 or 3");
  const int64_t precision = args_.softmax_precision;
  if (precision != 0 && precision != kOnnxFloat && precision != kOnnxFloat16 &&
      precision != kOnnxDouble && precision != kOnnxBfloat16)
    bad_value("softmax_precision is ", precision,
              "; it needs 1 (float32), 10 (float16), 11 (float64) or 16 (bfloat16)");
  if (args_.has_window != 0)
    window_ = {checked_side(args_.left_window_size, "left_window_size is "),
               checked_side(args_.right_window_size, "right_window_size is ")};
  if (args_.is_causal != 0) window_.right = 0;
  factors_ = {args_.has_scale != 0 ? args_.scale : default_scale(queries_.extents.dim),
              args_.softcap, working_element()};
}

std::array<OutputSpec, 4> Attention::output_specs() const {
  const Extents& q = queries_.extents;
  const Extents& v = values_.extents;
  return {{{q_.dtype(), {q.outer, q.heads, q.tokens, v.dim}, q_.rank() == 3},
           {k_.dtype(), {q.outer, v.heads, total_tokens_, q.dim}},
           {v_.dtype(), {q.outer, v.heads, total_tokens_, v.dim}},
           {q_.dtype(), {q.outer, q.heads, q.tokens, total_tokens_}}}};
}

rapt_onnx_shapes Attention::shapes() const {
  const auto [y, present_key, present_value, scores] = output_specs();
  return {sizeof(rapt_onnx_shapes),
          {y.shape(), present_key.shape(), present_value.shape(), scores.shape()}};
}

// Kernels take one type and keep the softmax in float32 or wider, so only two things need wider
// copies: V of another type, and a softmax in float64.
core::Element Attention::working_element() const {
  if (args_.softmax_precision == kOnnxDouble || q_.dtype() == RAPT_FLOAT64 ||
      v_.dtype() == RAPT_FLOAT64)
    return core::Element::f64;
  return q_.dtype() == v_.dtype() ? q_.element() : core::Element::f32;
}

// Fills `present`, and gives the past and the new tokens as one tensor of the working type.
Heads Attention::gather(Steps& steps, const Tensor& past, const Heads& fresh,
                        const std::optional<Heads>& present, const core::Integers& lens) const {
  const auto fill = [&](const Heads& to, const core::Integers& limits) {
    if (past) steps.copy(heads_of(past), to.some_tokens(0, past_tokens_));
    steps.copy(fresh, to.some_tokens(past_tokens_, fresh.extents.tokens), limits);
  };
  if (present) fill(*present, {});
  if (fresh.view.element == working_element()) {
    if (past_tokens_ == 0) return fresh;
    if (present) return *present;
  }
  Extents extents = fresh.extents;
  extents.tokens = total_tokens_;
  const Heads whole = steps.scratch(working_element(), extents);
  fill(whole, lens);
  return whole;
}

void Attention::plan(Steps& steps) const {
  const std::array<OutputSpec, 4> wanted = output_specs();
  std::array<std::optional<Heads>, 4> outputs;
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs_[index]) outputs[index] = wanted[index].heads_of(outputs_[index]);
  }
  const auto& [y, present_key, present_value, scores] = outputs;

  Heads q = queries_;
  if (q.view.element != working_element()) {
    q = steps.scratch(working_element(), q.extents);
    steps.copy(queries_, q);
  }
  // Scores from before the mask cover the padding too.
  const core::Integers lens = nonpad_.integers();
  const Heads k = gather(steps, past_key_, keys_, present_key, scores ? core::Integers{} : lens);
  const Heads v = gather(steps, past_value_, values_, present_value, lens);
  steps.attend(q, k, v, y);
  factors_.apply_to(steps.problem);

  if (scores && args_.qk_matmul_output_mode < kBiasedScores) plan_scores(steps, *scores);
  plan_visibility(steps.problem);
  if (mask_) steps.mask(mask_);
  if (scores && args_.qk_matmul_output_mode >= kBiasedScores) plan_scores(steps, *scores);
}

void Attention::plan_visibility(core::Problem& problem) const {
  problem.keys.lens = nonpad_.integers();
  problem.bottom_right = static_cast<bool>(nonpad_);
  problem.q_offset = past_tokens_;
  window_.apply_to(problem);
}

// The scores of the problem as it stands so far.
void Attention::plan_scores(Steps& steps, const Heads& to) const {
  steps.scores = {steps.problem, to.view, args_.qk_matmul_output_mode == kProbabilities,
                  nonpad_.integers()};
  if (args_.qk_matmul_output_mode == kProducts) steps.scores->problem.softcap = 0;
}

void Attention::check_memory(const core::Launch& launch) const {
  outputs_[0].require_given();
  footprint().require_usable();
  HostIntegers host(launch);
  if (!nonpad_ || !host.readable()) return;
  check_tokens({core::Storage::dense, total_tokens_, host.read(nonpad_), {}},
               static_cast<int32_t>(queries_.extents.outer), "nonpad_kv_seqlen", "");
}

}  // namespace rapt::api::onnx
