#include "api/append_call.hpp"

#include "api/execution.hpp"
#include "api/lengths.hpp"
#include "api/scales.hpp"
#include "cpu/append.hpp"
#include "cuda/append.hpp"

namespace rapt::api {
namespace {

struct Tensors {
  Tensor k_cache, v_cache, k, v, kv_lens, cu_seqlens, page_table;
  Scales k_scales, v_scales;
};

core::Append read_problem(const Tensors& given, int64_t layout) {
  const Layout& named = layout_named(layout);
  for (const Tensor* tensor : {&given.k_cache, &given.v_cache, &given.k, &given.v, &given.kv_lens})
    tensor->require_given();
  require_one_float_type({{&given.k_cache, &given.k_scales},
                          {&given.v_cache, &given.v_scales},
                          {&given.k, nullptr},
                          {&given.v, nullptr}});
  if (named.packed()) {
    given.cu_seqlens.require_given(" with layout \"thd\"");
  } else if (given.k.rank() != kThd.rank) {
    given.cu_seqlens.require_absent("unless k and v are packed, (T, H, D)");
  }

  const Layout& fresh_layout = given.cu_seqlens ? kThd : named;
  const Layout& dense_layout = layout == RAPT_BHSD ? kBhsd : kBshd;
  const Layout& cache_layout = given.page_table ? pool_layout(layout) : dense_layout;
  Extents cache = cache_layout.extents_of(given.k_cache);
  Extents fresh = fresh_layout.extents_of(given.k);

  core::Append append;
  append.batch = given.cu_seqlens   ? batch_of_prefix_sums(given.cu_seqlens)
                 : given.page_table ? static_cast<int32_t>(fresh.outer)
                                    : static_cast<int32_t>(cache.outer);
  append.heads = static_cast<int32_t>(cache.heads);
  fresh.outer = append.batch;
  fresh.heads = cache.heads;
  if (!given.page_table) cache.outer = append.batch;

  const auto transfer = [&](const Tensor& from, const Tensor& to,
                            const Scales& scales) -> core::CacheTransfer {
    fresh.dim = cache.dim = cache_layout.extents_of(to).dim;
    cache_layout.require(to, cache);
    fresh_layout.require(from, fresh);
    return {fresh_layout.view_of(from),
            scales.operand(to, cache_layout, append.batch,
                           ": a new token would change the scale of earlier ones"),
            static_cast<int32_t>(cache.dim)};
  };
  append.k = transfer(given.k, given.k_cache, given.k_scales);
  append.v = transfer(given.v, given.v_cache, given.v_scales);

  append.fresh.storage = given.cu_seqlens ? core::Storage::packed : core::Storage::dense;
  append.fresh.capacity = fresh.tokens;
  append.fresh.offsets = prefix_sums(given.cu_seqlens, append.batch);
  append.held.capacity = cache.tokens;
  if (given.page_table) {
    const PagedCache paged = paged_cache(given.page_table, append.batch, given.k_cache, cache);
    append.held = paged.tokens;
    append.pages = paged.pages;
  }
  append.held.lens = per_sequence(given.kv_lens, append.batch);
  return append;
}

void check_values(core::Append append, const Tensors& given, const core::Launch& launch) {
  HostIntegers host(launch);
  if (!host.readable()) return;
  append.fresh.offsets = host.read(given.cu_seqlens);
  append.held.lens = host.read(given.kv_lens);
  append.pages.entries = host.read(given.page_table);
  check_tokens(append.fresh, append.batch, "", "cu_seqlens");
  check_tokens(append.held, append.batch, "kv_lens", "");

  for (int32_t index = 0; index < append.batch; ++index) {
    const int32_t held = core::find_extent(append.held, index, 0).length;
    const int32_t fresh = core::find_extent(append.fresh, index, 0).length;
    if (fresh > append.held.capacity - held)
      bad_value(Name{"kv_lens", index}, " is ", held, ", and its sequence gets ", fresh,
                " new tokens; together they need to fit the capacity, ", append.held.capacity);
    if (given.page_table) check_pages(append.pages, index, {held, held + fresh});
  }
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
                      {{"v_cache.scale"}, args.v_scales}};
  const core::Append problem = read_problem(given, args.layout);
  // The scales of blocks are written, and those of heads are read.
  static constexpr rapt_tensor kNothing{};
  const Tensor absent({""}, kNothing);
  const auto if_read = [&](const Scales& scales) {
    return scales.blocked() ? &absent : &scales.tensor();
  };
  const auto if_written = [&](const Scales& scales) {
    return scales.blocked() ? &scales.tensor() : &absent;
  };
  require_usable(given.k_cache,
                 std::array{&given.k, &given.v, &given.kv_lens, &given.cu_seqlens,
                            &given.page_table, if_read(given.k_scales), if_read(given.v_scales)},
                 std::array{&given.k_cache, &given.v_cache, if_written(given.k_scales),
                            if_written(given.v_scales)});

  const Execution execution(context, given.k_cache.device());
  check_values(problem, given, execution.launch());
  if (problem.batch == 0 || problem.heads == 0 || problem.rows() == 0) return;
  if (execution.on_cpu()) return cpu::append(problem, execution.launch());
  cuda::append(problem, execution.launch());
  execution.finish(given.kv_lens.data());
}

}  // namespace rapt::api
