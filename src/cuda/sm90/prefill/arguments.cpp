#include "cuda/sm90/prefill/arguments.hpp"

#include <numeric>

#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace rapt::cuda::sm90 {
namespace {

int64_t outer_extent(const core::Problem& problem, const core::Tokens& tokens) {
  if (tokens.storage == core::Storage::paged) return problem.pages.pool_pages;
  return tokens.storage == core::Storage::dense ? problem.batch : 1;
}

}  // namespace

void map_mask(Arguments& arguments) {
  const core::Problem& problem = arguments.job.problem;
  const core::Mask& mask = problem.mask;
  const MapExtents extents{core::lesser<int64_t>(mask.keys, problem.keys.capacity), problem.q_heads,
                           core::lesser<int64_t>(mask.queries, problem.queries.capacity),
                           problem.batch};
  arguments.stages_mask = arguments.job.native_mask && has_aligned_rows(mask, 16) &&
                          has_mappable_strides(mask) && extents.dim > 0 && extents.tokens > 0;
  if (arguments.stages_mask)
    arguments.mask =
        make_tensor_map(mask, extents, arguments.job.tiling.heads, arguments.job.tiling.tokens);
}

Arguments make_arguments(const Job& job, const Spans& spans) {
  const core::Problem& problem = job.problem;
  Arguments arguments{.job = job, .box_keys = job.tiling.keys};
  arguments.q = make_tensor_map(problem.q,
                                {problem.qk_dim, problem.q_heads, problem.queries.capacity,
                                 outer_extent(problem, problem.queries)},
                                job.tiling.heads, job.tiling.tokens, spans.q);
  arguments.k = arguments.v = arguments.q;
  int64_t tokens = problem.keys.capacity;
  if (tokens == 0) return arguments;
  if (problem.keys.storage == core::Storage::paged) {
    tokens = problem.pages.page_size;
    // A box is whole swizzle periods of 8 rows, from one page.
    const int common = std::gcd(problem.pages.page_size, job.tiling.keys);
    arguments.box_keys = common % 8 == 0 ? common : 0;
  }
  if (arguments.box_keys == 0) return arguments;
  const int64_t outer = outer_extent(problem, problem.keys);
  arguments.k = make_tensor_map(problem.k, {problem.qk_dim, problem.kv_heads, tokens, outer}, 1,
                                arguments.box_keys, spans.k);
  arguments.v = make_tensor_map(problem.v, {problem.v_dim, problem.kv_heads, tokens, outer}, 1,
                                arguments.box_keys, spans.v);
  return arguments;
}

}  // namespace rapt::cuda::sm90
