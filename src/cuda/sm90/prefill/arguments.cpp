#include "cuda/sm90/prefill/arguments.hpp"

#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/prefill/config.hpp"

namespace rapt::cuda::sm90 {

namespace {

MapExtents mask_extents(const core::Problem& problem) {
  return {core::lesser<int64_t>(problem.mask.keys, problem.keys.capacity), problem.q_heads,
          core::lesser<int64_t>(problem.mask.queries, problem.queries.capacity), problem.batch};
}

}  // namespace

bool can_map_mask(const core::Problem& problem) {
  const MapExtents extents = mask_extents(problem);
  return has_aligned_rows(problem.mask, 16) && has_mappable_strides(problem.mask) &&
         extents.dim > 0 && extents.tokens > 0;
}

void map_mask(Arguments& arguments) {
  const Job& job = arguments.job;
  arguments.stages_mask = job.native_mask && can_map_mask(job.problem);
  if (arguments.stages_mask)
    arguments.mask = make_tensor_map(job.problem.mask, mask_extents(job.problem), job.tiling.heads,
                                     job.tiling.tokens);
}

void map_out(Arguments& arguments, core::Element element, int v_dim) {
  constexpr int kWarpRows = 16;
  const Job& job = arguments.job;
  const core::Problem& problem = job.problem;
  const bool in_bytes = core::is_quantized(problem.out);
  arguments.stages_out =
      job.normalize_only && (in_bytes || problem.out.element == element) &&
      kWarpRows % job.tiling.heads == 0 && job.tiling.rows() % kConsumerRows == 0 &&
      has_mappable_strides(problem.out) && problem.queries.capacity >= job.tiling.tokens / 2;
  if (arguments.stages_out)
    arguments.out =
        make_tensor_map(problem.out,
                        {problem.v_dim, problem.q_heads, problem.queries.capacity,
                         outer_extent(problem, problem.queries)},
                        job.tiling.heads, kWarpRows / job.tiling.heads, in_bytes ? v_dim : 128);
}

Arguments make_arguments(const Job& job, const Spans& spans) {
  const core::Problem& problem = job.problem;
  Arguments arguments{.job = job, .box_keys = keys_in_box(problem, job.tiling.keys)};
  core::Problem& own = arguments.job.problem;
  for (core::Operand* input : {&own.q, &own.k, &own.v}) {
    // The kernel finds the scales of a 16-bit input as it finds those of FP8.
    if (!core::is_quantized(*input) && input->scales.data != nullptr)
      input->scaling = core::Scaling::per_head;
  }
  arguments.q = make_tensor_map(problem.q,
                                {problem.qk_dim, problem.q_heads, problem.queries.capacity,
                                 outer_extent(problem, problem.queries)},
                                job.tiling.heads, job.tiling.tokens, spans.q);
  arguments.k = arguments.v = arguments.q;
  if (arguments.box_keys == 0) return arguments;
  arguments.k = make_key_map(problem, problem.k, problem.qk_dim, arguments.box_keys, spans.k);
  arguments.v = make_key_map(problem, problem.v, problem.v_dim, arguments.box_keys, spans.v);
  return arguments;
}

}  // namespace rapt::cuda::sm90
