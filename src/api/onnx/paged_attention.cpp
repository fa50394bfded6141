#include "api/onnx/paged_attention.hpp"

#include "api/validate/lengths.hpp"
#include "api/validate/rotary_tables.hpp"
#include "api/validate/sizes.hpp"

namespace rapt::api::onnx {

constexpr const char* kOffsets = "cumulative_sequence_length";

PagedAttention::PagedAttention(const rapt_paged_attention_args& args)
    : args_(args),
      query_({"query"}, args.query),
      key_({"key"}, args.key),
      value_({"value"}, args.value),
      key_cache_({"key_cache"}, args.key_cache),
      value_cache_({"value_cache"}, args.value_cache),
      offsets_({kOffsets}, args.cumulative_sequence_length),
      past_seqlens_({"past_seqlens"}, args.past_seqlens),
      block_table_({"block_table"}, args.block_table),
      cos_cache_({"cos_cache"}, args.cos_cache),
      sin_cache_({"sin_cache"}, args.sin_cache),
      slot_mapping_({"slot_mapping"}, args.slot_mapping),
      head_sink_({"head_sink"}, args.head_sink),
      q_norm_weight_({"q_norm_weight"}, args.q_norm_weight),
      k_norm_weight_({"k_norm_weight"}, args.k_norm_weight),
      k_scale_({"k_scale"}, args.k_scale),
      v_scale_({"v_scale"}, args.v_scale),
      output_({"output"}, args.output) {
  read_operands();
  read_caches();
  read_places();
  read_scores();
}

void PagedAttention::read_operands() {
  const int64_t heads = args_.num_heads;
  const int64_t kv_heads = args_.kv_num_heads;
  check_head_counts(heads, kv_heads);
  query_.require_given();
  query_.require_float();
  if (latent()) {
    key_.require_given(" with a latent cache");
    for (const Tensor* values : {&value_, &value_cache_})
      values->require_absent("with a latent cache");
  }
  if (key_) {
    queries_ = heads_of_packed(query_, heads, "num_heads");
    const auto read = [&](const Tensor& operand) {
      operand.require_given(" with key");
      operand.require_type_of(query_);
      operand.require_shape({2, {query_.extent(0), kv_heads * queries_.extents.dim}},
                            "(T, kv_num_heads * D)");
      return heads_of_packed(operand, kv_heads, "kv_num_heads");
    };
    keys_ = read(key_);
    values_ = latent() ? keys_.some_dims(0, 0) : read(value_);
  } else {
    value_.require_absent("without key, where query is the packed QKV");
    const Heads packed =
        heads_of_packed(query_, heads + 2 * kv_heads, "num_heads + 2 * kv_num_heads");
    queries_ = packed.some_heads(0, heads);
    keys_ = packed.some_heads(heads, kv_heads);
    values_ = packed.some_heads(heads + kv_heads, kv_heads);
  }
  check_rows(query_, queries_.extents);

  const int64_t dim = queries_.extents.dim;
  v_dim_ = args_.v_head_size != 0 ? args_.v_head_size : dim;
  if (v_dim_ < 0 || v_dim_ > dim || (v_dim_ != dim && !latent()))
    bad_value("v_head_size is ", v_dim_, "; it needs to be the head size, ", dim,
              ", or with a latent cache less");
  norm().check(query_, dim);
}

QkNorm PagedAttention::norm() const {
  return {q_norm_weight_, k_norm_weight_, args_.qk_norm_epsilon, args_.qk_norm_epsilon};
}

void PagedAttention::read_caches() {
  key_cache_.require_given();
  if (!latent()) value_cache_.require_given();
  formats_ = {{query_, key_cache_, value_cache_, k_scale_, v_scale_},
              args_.kv_num_heads,
              queries_.extents.dim};
  Extents pool = kTokensFirstPool.extents_of(key_cache_);
  pool.heads = args_.kv_num_heads;
  pool.dim = formats_.stored_dim();
  kTokensFirstPool.require(key_cache_, pool);
  if (value_cache_) kTokensFirstPool.require(value_cache_, pool);
}

void PagedAttention::read_places() {
  for (const Tensor* needed : {&offsets_, &past_seqlens_, &block_table_}) needed->require_given();
  core::Append& places = step_.places;
  const int64_t tokens = queries_.extents.tokens;
  places.batch = batch_of_prefix_sums(offsets_);
  if (places.batch == 0 && tokens > 0)
    bad_value(offsets_.has_shape(), "; it needs a sequence for the ", tokens, " tokens");
  places.fresh = {core::Storage::packed, tokens, {}, prefix_sums(offsets_, places.batch)};
  const PagedCache cache =
      paged_cache(block_table_, places.batch, key_cache_, kTokensFirstPool.extents_of(key_cache_));
  places.held = cache.tokens;
  places.held.lens = per_sequence(past_seqlens_, places.batch);
  places.pages = cache.pages;
  if (slot_mapping_) {
    slot_mapping_.require_integer();
    slot_mapping_.require_shape({1, {tokens}}, "(T,)");
    step_.slots = slot_mapping_.integers();
  }
  step_.kv_heads = static_cast<int32_t>(args_.kv_num_heads);
  if (args_.do_rotary != 1) return;

  const int64_t dim = queries_.extents.dim;
  if (args_.rotary_offset < 0 || args_.rotary_offset > dim)
    bad_value("rotary_offset is ", args_.rotary_offset, "; it needs to be from 0 to the head size");
  for (const Tensor* table : {&cos_cache_, &sin_cache_}) table->require_given(" with do_rotary");
  step_.rotary = rotary_tables(cos_cache_, sin_cache_, query_, dim - args_.rotary_offset);
  step_.rotary.interleaved = args_.rotary_interleaved == 1;
  step_.q_heads = static_cast<int32_t>(args_.num_heads);
}

void PagedAttention::read_scores() {
  const int64_t dim = queries_.extents.dim;
  if (args_.scale == 0 && v_dim_ != dim)
    bad_value("scale is missing; it is needed where v_head_size is not the head size");
  factors_ = {args_.scale != 0 ? args_.scale : default_scale(dim), args_.softcap, query_.element()};
  if (args_.local_window_size < -1)
    bad_value("local_window_size is ", args_.local_window_size, "; it needs 1 or more, or -1");
  window_ = {args_.local_window_size > 0 ? args_.local_window_size - 1 : -1,
             args_.bidirectional == 0 ? 0 : -1};
  if (!head_sink_) return;
  head_sink_.require_float();
  head_sink_.require_shape({1, {args_.num_heads}}, "(num_heads,)");
}

rapt_onnx_shapes PagedAttention::shapes() const {
  const rapt_onnx_shape output{query_.dtype(), 2, {query_.extent(0), args_.num_heads * v_dim_}};
  return {sizeof(rapt_onnx_shapes), {output, {}, {}, {}}};
}

Heads PagedAttention::pool_of(const Tensor& cache) const {
  return formats_.as_stored({kTokensFirstPool.view_of(cache), kTokensFirstPool.extents_of(cache)});
}

// A rotation starts at a row's first column, so the columns before it take a pass of their own.
void PagedAttention::plan_append(Steps& steps, core::PagedAppend append) const {
  const auto offset = static_cast<int32_t>(append.rotary.pairs > 0 ? args_.rotary_offset : 0);
  if (offset > 0) {
    core::PagedAppend& before = steps.paged_appends.emplace_back(append);
    before.rotary = {};
    before.q.dim = before.k.dim = offset;
    before.v.dim = 0;
    for (core::Transfer* rest : {&append.q, &append.k}) {
      rest->dim -= offset;
      for (core::View* view : {&rest->from, &rest->to})
        *view = Heads{*view, {}}.some_dims(offset, rest->dim).view;
    }
  }
  steps.paged_appends.push_back(append);
}

void PagedAttention::plan(Steps& steps) const {
  std::optional<Heads> output;
  if (output_) {
    output_.require_type_of(query_);
    output_.require_shape({2, {query_.extent(0), args_.num_heads * v_dim_}},
                          "the operator's shape");
    output = heads_of_packed(output_, args_.num_heads, "num_heads");
  }
  Heads new_q = queries_;
  Heads new_k = keys_;
  norm().plan(steps, new_q, new_k);
  const Heads q = step_.q_heads > 0 ? steps.scratch(query_.element(), new_q.extents) : new_q;
  const Heads k = pool_of(key_cache_);
  const Heads v = latent() ? k : pool_of(value_cache_);

  core::PagedAppend append = step_;
  const auto dim = static_cast<int32_t>(q.extents.dim);
  append.q = {new_q.view, q.view, dim};
  append.k = {new_k.view, k.view, dim};
  append.v = {values_.view, v.view, static_cast<int32_t>(values_.extents.dim)};
  append.kv_lens = static_cast<int32_t*>(steps.scratch(step_.places.batch, sizeof(int32_t)));
  if (formats_.quantized()) formats_.stage(steps, append, keys_.extents, k, v);
  plan_append(steps, append);

  steps.attend(q, k, v.some_dims(0, v_dim_), output);
  core::Problem& problem = steps.problem;
  problem.batch = step_.places.batch;
  problem.q.outer_stride = problem.out.outer_stride = 0;
  problem.queries = step_.places.fresh;
  problem.keys = step_.places.held;
  problem.keys.lens = {append.kv_lens, 1, false};
  problem.pages = step_.places.pages;
  problem.fills_out = true;
  check_pairs(problem);
  if (head_sink_)
    problem.sinks = {head_sink_.data(), 0, head_sink_.stride(0), head_sink_.element()};
  window_.apply_to(problem);
  factors_.apply_to(problem);
  if (formats_.quantized()) formats_.read(steps, k, v);
}

void PagedAttention::check_memory(const core::Launch& launch) const {
  output_.require_given();
  footprint().require_usable();
  check_values(launch);
}

void PagedAttention::check_values(const core::Launch& launch) const {
  HostIntegers host(launch);
  if (!host.readable()) return;
  core::Append places = step_.places;
  places.fresh.offsets = host.read(offsets_);
  places.pages.entries = host.read(block_table_);
  const core::Integers past = host.read(past_seqlens_);
  check_tokens(places.fresh, places.batch, "", kOffsets);
  for (int32_t index = 0; index < places.batch; ++index) {
    const Name name{"past_seqlens", index};
    const int64_t held = past[index];
    const int64_t count = core::count_fresh(places.fresh, index);
    if (held < 0 || held > places.held.capacity - count)
      bad_value(name, " is ", held, "; it needs to be from 0 to ", places.held.capacity - count,
                ", the room that block_table has before ", count, " new tokens");
    if (!step_.rotary.covers(held, count))
      bad_value(name, " is ", held, "; with ", count, " new tokens it needs more than the ",
                step_.rotary.positions, " rows of cos_cache");
    const int64_t first = window_.left < 0 ? 0 : core::greater<int64_t>(held - window_.left, 0);
    if (count > 0)
      check_pages(places.pages, index,
                  {static_cast<int32_t>(first), static_cast<int32_t>(held + count)});
  }
  const core::Integers slots = host.read(slot_mapping_);
  for (int64_t token = 0; slots && token < places.fresh.capacity; ++token) {
    if (slots[token] >= step_.pool_rows())
      bad_value(Name{"slot_mapping", token}, " is ", slots[token],
                "; it needs a row of the pool, below ", step_.pool_rows(), ", or -1");
  }
}

}  // namespace rapt::api::onnx
