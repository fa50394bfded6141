// The plain decode's kernels.
#include "cuda/sm80/decode/one_range_call.hpp"
#include "cuda/sm80/decode/plain.cuh"

namespace rapt::cuda::decode {
namespace {

DenseRows rows_of(const core::View& view) {
  const int64_t bytes = core::bytes_of(view.element);
  return {static_cast<char*>(view.data), view.outer_stride * bytes, view.head_stride * bytes,
          view.token_stride * bytes};
}

PlainJob plain_job(const Job& job, const OneRangeGrid& grid) {
  const core::Problem& problem = job.problem;
  const auto side = [](int64_t reach) {
    return static_cast<int32_t>(core::lesser(reach, kMostSimpleTokens));
  };
  return {.lens = problem.keys.lens,
          .kv_heads = grid.kv_heads,
          .groups_per_sequence = grid.groups_per_unit,
          .proportional = grid.proportional,
          .out_element = problem.out.element,
          .capacity = static_cast<uint32_t>(problem.keys.capacity),
          .batch = static_cast<uint32_t>(problem.batch),
          .groups = grid.groups,
          .queries = static_cast<uint32_t>(job.tiling.tokens),
          .heads = static_cast<uint32_t>(job.tiling.heads),
          .heads_reciprocal = static_cast<uint32_t>(job.heads_reciprocal),
          .qk_dim = problem.qk_dim,
          .v_dim = problem.v_dim,
          .left = side(problem.left),
          .right = side(problem.right),
          .scale = job.scale,
          .k = rows_of(problem.k),
          .v = rows_of(problem.v),
          .q = rows_of(problem.q),
          .out = rows_of(problem.out),
          .lse = rows_of(problem.lse),
          .partials = job.partials,
          .counters = job.counters,
          .quantized_out = problem.out};
}

template <class V, int Warps>
void launch_with(const OneRangePlan& plan, const core::Launch& launch) {
  const Job& job = plan.prepared.job;
  const auto with_rows = [&]<int Rows> {
    launch_kernel<sm80_decode_plain<V, Warps, Rows>>(
        {plan.grid.ctas(), 32 * Warps, kReductionBytes<V::kVDim, Warps> / 16 * Rows},
        plain_job(job, plan.grid), launch);
  };
  job.tiling.rows() <= 8 ? with_rows.template operator()<8>() : with_rows.template operator()<16>();
}

}  // namespace

void launch_plain(const OneRangePlan& plan, const core::Launch& launch) {
  DirectVariants::with(plan.prepared.job.problem, [&]<class V>(V) {
    plan.grid.warps == 4 ? launch_with<V, 4>(plan, launch) : launch_with<V, 8>(plan, launch);
  });
}

}  // namespace rapt::cuda::decode
