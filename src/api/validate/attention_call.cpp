#include "api/validate/attention_call.hpp"

#include <algorithm>

#include "api/validate/lengths.hpp"
#include "api/validate/mask_axes.hpp"
#include "api/validate/options.hpp"
#include "api/validate/sizes.hpp"
#include "api/validate/sparse.hpp"
#include "core/sequence.hpp"

namespace rapt::api {
namespace {

constexpr const char* kOnlyPacked = "unless layout is \"thd\"";
constexpr const char* kOnlyValues = ": only v may have them along its tokens";

void check_mask_covers(const Tensor& mask, int32_t extent, int64_t longest, const char* side) {
  if (extent < longest)
    bad_value(mask.has_shape(), "; it needs a ", side, " extent of 1, or of at least ", longest,
              " to cover the longest sequence");
}

// An axis of one element has a made-up stride, which must not hide that v lies inside k.
void match_unused_strides(core::View& v, const core::View& k, const Extents& extents) {
  if (v.data != k.data) return;
  if (extents.outer == 1) v.outer_stride = k.outer_stride;
  if (extents.heads == 1) v.head_stride = k.head_stride;
  if (extents.tokens == 1) v.token_stride = k.token_stride;
}

}  // namespace

AttentionCall::AttentionCall(const rapt_attention_args& args)
    : args_(args),
      layout_(layout_named(args.layout)),
      q_({"q"}, args.q),
      k_({"k"}, args.k),
      v_({"v"}, args.v),
      out_({"out"}, args.out),
      lse_({"lse"}, args.lse),
      mask_({"mask"}, args.mask),
      alibi_slopes_({"alibi_slopes"}, args.alibi_slopes),
      sinks_({"sinks"}, args.sinks),
      q_lens_({"q_lens"}, args.q_lens),
      kv_lens_({"kv_lens"}, args.kv_lens),
      kv_starts_({"kv_starts"}, args.kv_starts),
      cu_seqlens_q_({"cu_seqlens_q"}, args.cu_seqlens_q),
      cu_seqlens_kv_({"cu_seqlens_kv"}, args.cu_seqlens_kv),
      page_table_({"page_table"}, args.page_table),
      q_offsets_({"q_offset"}, args.q_offsets),
      qv_({"qv"}, args.qv),
      indices_({"indices"}, args.indices),
      key_ranges_({"key_ranges"}, args.key_ranges),
      shared_prefix_tensor_({"shared_prefix"}, args.shared_prefix_tensor),
      q_scales_({"q.scale"}, args.q_scales),
      k_scales_({"k.scale"}, args.k_scales),
      v_scales_({"v.scale"}, args.v_scales),
      qv_scales_({"qv.scale"}, args.qv_scales),
      out_scales_({"out.scale"}, args.out_scales) {
  for (const Tensor* operand : {&q_, &k_, &v_}) operand->require_given();
  if (qv_scales_) qv_.require_given(" with its scales");
  // A v that is named twice stands in for an absent qv.
  const MaybeScaled last = qv_ ? MaybeScaled{&qv_, &qv_scales_} : MaybeScaled{&v_, &v_scales_};
  const Tensor* unscaled =
      require_one_float_type({{&q_, &q_scales_}, {&k_, &k_scales_}, {&v_, &v_scales_}, last});
  if (q_scales_ && unscaled != nullptr && unscaled->dtype() == RAPT_FLOAT64)
    bad_type(unscaled->name(),
             " has type float64; beside an 8-bit q it needs float32, float16, bfloat16 or 8 bits");
  read_queries();
  read_keys();
  read_qv();
  check_pairs(problem_);
  read_results();
  read_positions();
  read_scores();
  window_.apply_to(problem_);
  read_mask();
  problem_.lists = key_lists(indices_, args.index_rows, args.index_keys, problem_);
  problem_.ranges = key_ranges(key_ranges_, problem_);
  shared_prefix_ = read_shared_prefix(args.shared_prefix, shared_prefix_tensor_, page_table_);

  if (args.num_splits < 0)
    bad_value("num_splits is ", args.num_splits, "; it needs 1 or more, or 0 to choose");
  problem_.num_splits = static_cast<int32_t>(core::lesser<int64_t>(args.num_splits, INT32_MAX));
  problem_.batch_invariant = args.batch_invariant != 0;
  restate_if_headless(problem_);
}

void AttentionCall::read_queries() {
  query_extents_ = layout_.extents_of(q_);
  check_rows(q_, query_extents_);
  problem_.q_heads = static_cast<int32_t>(query_extents_.heads);
  problem_.qk_dim = static_cast<int32_t>(query_extents_.dim);

  if (!layout_.packed()) {
    cu_seqlens_q_.require_absent(kOnlyPacked);
    problem_.batch = static_cast<int32_t>(query_extents_.outer);
  } else if (cu_seqlens_q_) {
    problem_.batch = batch_of_prefix_sums(cu_seqlens_q_);
  } else if (q_lens_) {
    q_lens_.require_rank(1, "(B,)");
    problem_.batch = q_lens_.limited_extent(0, "an extent");
  } else {
    bad_value("cu_seqlens_q and q_lens are both missing; layout \"thd\" needs one or both");
  }
  problem_.queries = {layout_.packed() ? core::Storage::packed : core::Storage::dense,
                      query_extents_.tokens, per_sequence(q_lens_, problem_.batch),
                      prefix_sums(cu_seqlens_q_, problem_.batch)};
}

void AttentionCall::read_keys() {
  const Layout& layout = page_table_ ? pool_layout(args_.layout) : layout_;
  Extents extents = layout.extents_of(k_);
  if (!page_table_) extents.outer = query_extents_.outer;
  extents.dim = problem_.qk_dim;
  layout.require(k_, extents);
  check_groups(q_, problem_.q_heads, k_, extents.heads);
  extents.dim = layout.extents_of(v_).dim;
  layout.require(v_, extents);
  problem_.kv_heads = static_cast<int32_t>(extents.heads);
  problem_.v_dim = static_cast<int32_t>(extents.dim);
  problem_.q = q_scales_.operand(q_, layout_, problem_.batch, kOnlyValues, problem_.kv_heads);
  problem_.k = k_scales_.operand(k_, layout, problem_.batch, kOnlyValues);
  problem_.v = v_scales_.operand(v_, layout, problem_.batch, nullptr);
  match_unused_strides(problem_.v, problem_.k, extents);
  if (problem_.v.scaling == problem_.k.scaling && problem_.k.scaling != core::Scaling::per_head)
    match_unused_strides(problem_.v.scales, problem_.k.scales, extents);

  if (page_table_) {
    kv_lens_.require_given(" with page_table");
    cu_seqlens_kv_.require_absent("with page_table");
    const PagedCache cache = paged_cache(page_table_, problem_.batch, k_, extents);
    problem_.keys = cache.tokens;
    problem_.pages = cache.pages;
  } else {
    if (!layout.packed()) cu_seqlens_kv_.require_absent(kOnlyPacked);
    if (layout.packed() && !cu_seqlens_kv_ && !kv_lens_)
      bad_value("cu_seqlens_kv and kv_lens are both missing; layout \"thd\" needs one or both");
    problem_.keys.storage = problem_.queries.storage;
    problem_.keys.capacity = extents.tokens;
    problem_.keys.offsets = prefix_sums(cu_seqlens_kv_, problem_.batch);
  }
  problem_.keys.lens = per_sequence(kv_lens_, problem_.batch);
  problem_.kv_starts = per_sequence(kv_starts_, problem_.batch);
}

void AttentionCall::read_qv() {
  if (!qv_) return;
  Extents extents = query_extents_;
  extents.dim = problem_.v_dim;
  layout_.require(qv_, extents);
  problem_.qv = qv_scales_.operand(qv_, layout_, problem_.batch, kOnlyValues, problem_.kv_heads);
}

void AttentionCall::read_results() {
  Extents extents = query_extents_;
  extents.dim = problem_.v_dim;
  if (out_ || out_scales_) {
    problem_.out = out_scales_.result(out_, layout_, extents, problem_.batch);
  } else {
    // What is explained without an output is explained for a compact one of q's type.
    const Shape shape = layout_.shape_of(extents);
    const rapt_tensor compact{nullptr, query_type(), shape.rank, shape.extents.data(), nullptr, {}};
    problem_.out = {layout_.view_of(Tensor({"out"}, compact)), {}};
  }
  if (lse_) {
    lse_.require_type(q_.dtype() == RAPT_FLOAT64 ? RAPT_FLOAT64 : RAPT_FLOAT32);
    problem_.lse = layout_.lse_view_of(lse_, extents);
  }
  if ((args_.fill & ~int64_t{RAPT_FILL_OUT | RAPT_FILL_LSE}) != 0)
    bad_value("fill is ", args_.fill, "; it needs a sum of RAPT_FILL_OUT and RAPT_FILL_LSE");
  problem_.fills_out = layout_.packed() && (args_.fill & RAPT_FILL_OUT) != 0;
  problem_.fills_lse = layout_.packed() && (args_.fill & RAPT_FILL_LSE) != 0 && lse_;
}

void AttentionCall::read_positions() {
  if (args_.has_window != 0)
    window_ = {checked_side(args_.window_left, "window has a left side of "),
               checked_side(args_.window_right, "window has a right side of ")};
  if (args_.causal != 0) window_.right = 0;
  if (args_.has_q_offset != 0) {
    q_offsets_.require_absent("as a tensor when has_q_offset is set");
    problem_.q_offset = args_.q_offset;
  }
  if (q_offsets_) {
    q_offsets_.require_integer();
    if (q_offsets_.rank() != 0) q_offsets_.require_shape({1, {problem_.batch}}, "(B,)");
    problem_.q_offsets = q_offsets_.integers();
  }
  problem_.bottom_right = args_.has_q_offset == 0 && !q_offsets_;
}

void AttentionCall::read_scores() {
  const int64_t products = problem_.qk_dim + (qv_ ? problem_.v_dim : 0);
  const double scale = args_.has_scale != 0 ? args_.scale : default_scale(products);
  ScoreFactors(scale, args_.softcap, q_.element()).apply_to(problem_);

  if (alibi_slopes_) {
    alibi_slopes_.require_float();
    const bool each_sequence = alibi_slopes_.rank() == 2;
    if (each_sequence) {
      alibi_slopes_.require_shape({2, {problem_.batch, problem_.q_heads}}, "(Hq,), or (B, Hq)");
    } else {
      alibi_slopes_.require_shape({1, {problem_.q_heads}}, "(B, Hq), or (Hq,)");
    }
    problem_.alibi_slopes = {alibi_slopes_.data(), each_sequence ? alibi_slopes_.stride(0) : 0,
                             alibi_slopes_.stride(each_sequence ? 1 : 0), alibi_slopes_.element()};
  }
  if (sinks_) {
    sinks_.require_float();
    sinks_.require_shape({1, {problem_.q_heads}}, "(Hq,)");
    problem_.sinks = {sinks_.data(), 0, sinks_.stride(0), sinks_.element()};
  }
}

void AttentionCall::read_mask() {
  if (!mask_) return;
  if (mask_.dtype() != RAPT_BOOL) mask_.require_float(", or bool");
  if (mask_.rank() > kMaxRank)
    bad_value(mask_.has_shape(), "; it needs to broadcast to (B, Hq, Sq, Skv)");

  const MaskAxes axes(mask_);
  // Packed and paged inputs have no Sq and Skv to match, only lengths for check_values to compare.
  const bool dense = problem_.keys.storage == core::Storage::dense;
  const Shape whole{
      kMaxRank,
      {problem_.batch, problem_.q_heads, dense ? problem_.queries.capacity : axes.queries(),
       dense ? problem_.keys.capacity : axes.keys()}};
  if (!axes.broadcasts_to(whole))
    bad_value(mask_.has_shape(), "; it needs to broadcast to (B, Hq, Sq, Skv) = ", whole);

  const auto covered = [](int64_t extent) {
    return static_cast<int32_t>(extent == 1 || extent > INT32_MAX ? core::kMaxTokens : extent);
  };
  problem_.mask = {axes.view, covered(axes.queries()), covered(axes.keys())};
}

bool AttentionCall::lengths_have_memory() const {
  const std::array lengths{&q_lens_,       &kv_lens_,       &kv_starts_,
                           &cu_seqlens_q_, &cu_seqlens_kv_, &q_offsets_};
  return std::all_of(lengths.begin(), lengths.end(),
                     [](const Tensor* each) { return each->has_memory(); });
}

void AttentionCall::check_memory(const core::Launch& launch) const {
  out_.require_given();
  footprint().require_usable();
  if (!core::kEqualLengths.serves(problem_)) check_values(launch);
}

void AttentionCall::check_values(const core::Launch& launch) const {
  HostIntegers host(launch);
  if (!host.readable()) return;
  core::Problem problem = problem_;
  problem.queries.lens = host.read(q_lens_);
  problem.queries.offsets = host.read(cu_seqlens_q_);
  problem.keys.lens = host.read(kv_lens_);
  problem.keys.offsets = host.read(cu_seqlens_kv_);
  problem.kv_starts = host.read(kv_starts_);
  problem.q_offsets = host.read(q_offsets_);
  problem.pages.entries = host.read(page_table_);
  if (shared_prefix_.on_device) checked_prefix(host.read(shared_prefix_tensor_)[0]);

  const int64_t queries = check_tokens(problem.queries, problem.batch, "q_lens", "cu_seqlens_q");
  const int64_t keys = check_tokens(problem.keys, problem.batch, "kv_lens", "cu_seqlens_kv");
  check_mask_covers(mask_, problem.mask.queries, queries, "query");
  check_mask_covers(mask_, problem.mask.keys, keys, "key");
  for (int32_t index = 0; kv_starts_ && index < problem.batch; ++index) {
    if (problem.kv_starts[index] < 0)
      bad_value(Name{"kv_starts", index}, " is ", problem.kv_starts[index], "; it needs 0 or more");
  }
  for (int32_t index = 0; q_offsets_ && index < problem.batch; ++index)
    window_.check_offset(problem, {"q_offset", index}, problem.q_offsets[index]);

  core::TokensBefore before;
  for (int32_t index = 0; page_table_ && index < problem.batch; ++index) {
    check_pages(problem.pages, index, core::find_sequence(problem, index, before).keys);
    before = core::step_past(problem, index, before);
  }
}

}  // namespace rapt::api
