#include "api/validate/append_call.hpp"

#include "api/dispatch/execution.hpp"
#include "api/validate/lengths.hpp"
#include "api/validate/rotary_tables.hpp"
#include "api/validate/scales.hpp"
#include "cpu/ops/append.hpp"
#include "cuda/ops/append.hpp"

namespace rapt::api {
namespace {

struct Tensors {
  Tensor k_cache, v_cache, k, v, kv_lens, cu_seqlens, page_table;
  Scales k_scales, v_scales;
  Tensor new_kv_lens, rotary_cos, rotary_sin, rotary_positions, q, rotated_q, cu_seqlens_q;
  Tensor slots;
};

// Rotation is linear, so 8-bit tokens need no scales to go into a cache of their own type.
bool rotates_8_bits(const Tensors& given) {
  return given.rotary_cos && has_quantized_type(given.k_cache) && !given.k_scales &&
         !given.v_scales;
}

void require_float_of_any_width(const Tensor& tensor) {
  if (!has_quantized_type(tensor)) tensor.require_float(", or 8 bits");
}

void require_types(const Tensors& given) {
  if (rotates_8_bits(given)) {
    given.k.require_type_of(given.k_cache);
    given.v.require_type_of(given.v_cache);
    require_float_of_any_width(given.v_cache);
    require_float_of_any_width(given.rotary_cos);
    if (given.q) require_float_of_any_width(given.q);
    return;
  }
  if (!given.v_cache) {
    require_one_float_type({{&given.k_cache, &given.k_scales}, {&given.k, nullptr}});
    return;
  }
  require_one_float_type({{&given.k_cache, &given.k_scales},
                          {&given.v_cache, &given.v_scales},
                          {&given.k, nullptr},
                          {&given.v, nullptr}});
}

void require_tokens_and_caches(const Tensors& given) {
  given.k_cache.require_given();
  given.k.require_given();
  if (given.v || given.v_cache || given.v_scales || given.new_kv_lens || given.rotary_cos) {
    given.v_cache.require_given();
    given.v.require_given();
  }
  require_types(given);
}

// The tokens' places come from slots, or else from lengths.
void require_places(const Tensors& given, const Layout& named) {
  if (given.slots) {
    for (const Tensor* tensor : {&given.kv_lens, &given.cu_seqlens, &given.page_table,
                                 &given.new_kv_lens, &given.rotary_cos})
      tensor->require_absent("with slots");
    return;
  }
  given.kv_lens.require_given(", or slots in its place");
  if (named.packed()) {
    given.cu_seqlens.require_given(" with layout \"thd\"");
  } else if (given.k.rank() != kThd.rank) {
    given.cu_seqlens.require_absent("unless k and v are packed, (T, H, D)");
  }
}

core::Append read_problem(const Tensors& given, int64_t layout) {
  const Layout& named = layout_named(layout);
  require_tokens_and_caches(given);
  require_places(given, named);

  const bool pooled = given.page_table || given.slots;
  const Layout& fresh_layout = given.cu_seqlens || given.slots ? kThd : named;
  const Layout& cache_layout = pooled ? pool_layout(layout) : dense_layout(layout);
  Extents cache = cache_layout.extents_of(given.k_cache);
  Extents fresh = fresh_layout.extents_of(given.k);

  core::Append append;
  append.batch = given.cu_seqlens ? batch_of_prefix_sums(given.cu_seqlens)
                                  : static_cast<int32_t>(pooled ? fresh.outer : cache.outer);
  append.heads = static_cast<int32_t>(cache.heads);
  fresh.outer = append.batch;
  fresh.heads = cache.heads;
  if (!pooled) cache.outer = append.batch;

  const auto transfer = [&](const Tensor& from, const Tensor& to,
                            const Scales& scales) -> core::CacheTransfer {
    fresh.dim = cache.dim = cache_layout.extents_of(to).dim;
    cache_layout.require(to, cache);
    fresh_layout.require(from, fresh);
    if (scales.blocked()) scales.require_written_type();
    return {fresh_layout.view_of(from),
            scales.operand(to, cache_layout, append.batch,
                           ": a new token would change the scale of earlier ones"),
            static_cast<int32_t>(cache.dim)};
  };
  append.k = transfer(given.k, given.k_cache, given.k_scales);
  if (given.v) append.v = transfer(given.v, given.v_cache, given.v_scales);

  append.fresh.storage = fresh_layout.packed() ? core::Storage::packed : core::Storage::dense;
  append.fresh.capacity = fresh.tokens;
  append.fresh.offsets = prefix_sums(given.cu_seqlens, append.batch);
  append.held.capacity = cache.tokens;
  if (given.page_table) {
    const PagedCache paged = paged_cache(given.page_table, append.batch, given.k_cache, cache);
    append.held = paged.tokens;
    append.pages = paged.pages;
  }
  if (given.slots) {
    given.slots.require_integer();
    given.slots.require_shape({1, {fresh.tokens}}, "(T,)");
    append.slots = given.slots.integers();
    append.pages = pages_of(given.k_cache, cache);
  }
  append.held.lens = per_sequence(given.kv_lens, append.batch);
  return append;
}

void read_queries(core::CacheStep& step, const Tensors& given, int64_t layout) {
  given.rotated_q.require_given(" with q");
  const Layout& named = given.cu_seqlens_q ? kThd : dense_layout(layout);
  Extents extents = named.extents_of(given.q);
  extents.outer = step.append.batch;
  extents.dim = step.k.dim;
  for (const Tensor* queries : {&given.q, &given.rotated_q}) {
    queries->require_type_of(rotates_8_bits(given) ? given.q : given.k);
    named.require(*queries, extents);
  }
  step.q_heads = static_cast<int32_t>(extents.heads);
  step.q = {named.view_of(given.q), named.view_of(given.rotated_q), step.k.dim};
  step.queries.storage = named.packed() ? core::Storage::packed : core::Storage::dense;
  step.queries.capacity = extents.tokens;
  step.queries.offsets = prefix_sums(given.cu_seqlens_q, step.append.batch);
}

core::CacheStep read_step(const Tensors& given, const rapt_append_args& args) {
  core::CacheStep step;
  core::Append& append = step.append = read_problem(given, args.layout);
  append.k.must_fit = args.k_must_fit != 0 && append.k.to.scaling == core::Scaling::per_head;
  append.v.must_fit = args.v_must_fit != 0 && append.v.to.scaling == core::Scaling::per_head;
  step.kv_heads = append.heads;
  step.q = step.k = {append.k.from, append.k.to, append.k.dim};
  step.v = {append.v.from, append.v.to, append.v.dim};
  for (const Tensor* extra : {&given.new_kv_lens, &given.rotary_cos}) {
    if (*extra && (given.k_scales || given.v_scales))
      fail(core::Fault::unsupported, extra->name(), " is not served with a quantised cache");
  }
  if (given.new_kv_lens) {
    given.new_kv_lens.require_type(RAPT_INT32);
    given.new_kv_lens.require_shape({1, {append.batch}}, "(B,)");
    step.new_lens = static_cast<int32_t*>(given.new_kv_lens.data());
    step.new_lens_stride = given.new_kv_lens.stride(0);
  }
  if (given.rotary_cos) {
    given.rotary_sin.require_given(" with rotary_cos");
    const Tensor& typed_like = rotates_8_bits(given) ? given.rotary_cos : given.k;
    step.rotary = rotary_tables(given.rotary_cos, given.rotary_sin, typed_like, step.k.dim);
    step.rotary.interleaved = args.rotary_interleaved != 0;
    step.first_positions = per_sequence(given.rotary_positions, append.batch);
    step.queries_at_first_position = args.q_at_first_position != 0;
  } else {
    for (const Tensor* tensor : {&given.rotary_sin, &given.rotary_positions, &given.q})
      tensor->require_absent("without rotary_cos");
  }
  if (given.q) {
    read_queries(step, given, args.layout);
  } else {
    given.rotated_q.require_absent("without q");
    given.cu_seqlens_q.require_absent("without q");
  }
  return step;
}

void check_positions(const core::CacheStep& step, int32_t index) {
  const int64_t count = core::count_positions(step, index);
  const int64_t first = core::first_position(step, index);
  if (!step.rotary.covers(first, count))
    bad_value("rotary_cos has ", step.rotary.positions, " positions; sequence ", index,
              " needs those from ", first, " to ", first + count - 1);
}

// The first new value that its head's scale would clip is an error.
void check_fit(const core::Append& append, const core::CacheTransfer& transfer, const char* name) {
  const core::View& from = transfer.from;
  for (int64_t row = 0; transfer.must_fit && row < append.rows(); ++row) {
    const core::Move move = core::find_move(append, row);
    for (int32_t head = 0; move.valid && head < append.heads; ++head) {
      const int64_t first = core::key_offset(from, move.from, head);
      const float amax = core::largest_finite(from, {.wide = first, .end = transfer.dim});
      const float scale = core::load_scale(
          transfer.to, core::scale_offset(transfer.to, move.sequence, 0, head, 0), 0);
      if (core::clips(amax, scale, transfer.to.element))
        bad_value(name, " has a magnitude of ", amax, " in head ", head, " of sequence ",
                  move.sequence, "; the scale of ", name, "_cache has room for ",
                  std::abs(scale) * core::largest_float8(transfer.to.element),
                  ". Quantise the cache from larger values, or as \"mxfp8\"");
    }
  }
}

void check_slots(const core::Append& append) {
  const int64_t pool_slots = int64_t{append.pages.pool_pages} * append.pages.page_size;
  for (int64_t row = 0; row < append.rows(); ++row) {
    if (append.slots[row] >= pool_slots)
      bad_value(Name{"slots", row}, " is ", append.slots[row], "; it needs to be below the pool's ",
                pool_slots, " slots, or negative to skip its token");
  }
}

void check_sequences(core::CacheStep& step, const Tensors& given, HostIntegers& host) {
  core::Append& append = step.append;
  step.queries.offsets = host.read(given.cu_seqlens_q);
  step.first_positions = host.read(given.rotary_positions);
  check_tokens(step.queries, append.batch, "", "cu_seqlens_q");
  append.fresh.offsets = host.read(given.cu_seqlens);
  append.held.lens = host.read(given.kv_lens);
  append.pages.entries = host.read(given.page_table);
  check_tokens(append.fresh, append.batch, "", "cu_seqlens");
  check_tokens(append.held, append.batch, "kv_lens", "");

  for (int32_t index = 0; index < append.batch; ++index) {
    const auto held = static_cast<int32_t>(append.held.lens[index]);
    const auto fresh = static_cast<int32_t>(core::count_fresh(append.fresh, index));
    if (fresh > append.held.capacity - held)
      bad_value(Name{"kv_lens", index}, " is ", held, ", and its sequence gets ", fresh,
                " new tokens; together they need to fit the capacity, ", append.held.capacity);
    if (given.page_table) check_pages(append.pages, index, {held, held + fresh});
    if (given.rotary_cos) check_positions(step, index);
  }
}

void check_values(core::CacheStep step, const Tensors& given, const core::Launch& launch) {
  HostIntegers host(launch);
  if (!host.readable()) return;
  core::Append& append = step.append;
  append.slots = host.read(given.slots);
  given.slots ? check_slots(append) : check_sequences(step, given, host);
  if (launch.device.kind != core::DeviceKind::cpu) return;
  check_fit(append, append.k, "k");
  check_fit(append, append.v, "v");
}

}  // namespace

void append(const rapt_append_args& args, const rapt_context* context) {
  const Tensors given{{{"k_cache"}, args.k_cache},
                      {{"v_cache"}, args.v_cache},
                      {{"k"}, args.k},
                      {{"v"}, args.v},
                      {{"kv_lens"}, args.kv_lens},
                      {{"cu_seqlens"}, args.cu_seqlens},
                      {{"page_table"}, args.page_table},
                      {{"k_cache.scale"}, args.k_scales},
                      {{"v_cache.scale"}, args.v_scales},
                      {{"new_kv_lens"}, args.new_kv_lens},
                      {{"rotary_cos"}, args.rotary_cos},
                      {{"rotary_sin"}, args.rotary_sin},
                      {{"rotary_positions"}, args.rotary_positions},
                      {{"q"}, args.q},
                      {{"rotated_q"}, args.rotated_q},
                      {{"cu_seqlens_q"}, args.cu_seqlens_q},
                      {{"slots"}, args.slots}};
  const core::CacheStep step = read_step(given, args);
  const core::Append& problem = step.append;
  // The scales of blocks are written, and those of heads are read.
  static constexpr rapt_tensor kNothing{};
  const Tensor absent({""}, kNothing);
  const auto if_read = [&](const Scales& scales) {
    return scales.blocked() ? &absent : &scales.tensor();
  };
  const auto if_written = [&](const Scales& scales) {
    return scales.blocked() ? &scales.tensor() : &absent;
  };
  const std::array read{&given.k,
                        &given.v,
                        &given.kv_lens,
                        &given.cu_seqlens,
                        &given.page_table,
                        if_read(given.k_scales),
                        if_read(given.v_scales),
                        &given.rotary_cos,
                        &given.rotary_sin,
                        &given.rotary_positions,
                        &given.q,
                        &given.cu_seqlens_q,
                        &given.slots};
  const std::array written{
      &given.k_cache,     &given.v_cache,  if_written(given.k_scales), if_written(given.v_scales),
      &given.new_kv_lens, &given.rotated_q};
  const Footprint footprint{given.k_cache, read, written};
  footprint.require_usable();

  const Execution execution(context, given.k_cache.device());
  check_values(step, given, execution.launch());
  if (problem.batch == 0 || footprint.writes_nothing()) return;
  if (given.new_kv_lens || given.rotary_cos) {
    (execution.on_cpu() ? cpu::step_cache : cuda::step_cache)(step, execution.launch());
  } else if (problem.heads > 0 && problem.rows() > 0) {
    (execution.on_cpu() ? cpu::append : cuda::append)(problem, execution.launch());
  }
  execution.finish((given.slots ? given.slots : given.kv_lens).data());
}

}  // namespace rapt::api
