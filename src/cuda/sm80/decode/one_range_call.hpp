// The host's side of the one-range schedule.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/scheduler/one_range.hpp"

namespace rapt::cuda::decode {

struct OneRangePlan {
  PreparedJob prepared;
  OneRangeGrid grid;

  OneRangePlan(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, make_one_range_tiling(problem, 1), workspace),
        grid(choose_one_range_grid(problem, device.multiprocessors)) {
    prepared.job.tiling.keys *= grid.warps;
    if (!grid.may_split()) return;
    prepared.reserve_partials(grid.ctas() * prepared.job.tiling.rows());
    prepared.reserve_counters(static_cast<int>(grid.ctas()));
  }

  // Whether the plain kernel serves it.
  [[nodiscard]] bool is_plain() const {
    using core::Feature;
    constexpr core::FastPath kPlain{
        "plain kernel", core::kHalfTypes | core::Features{Feature::kv_lens, Feature::right_bound,
                                                          Feature::left_bound, Feature::odd_scale,
                                                          Feature::lse, Feature::quantized_out}};
    const Job& job = prepared.job;
    return grid.warps > 1 && (job.out_is_half4 || core::is_quantized(job.problem.out)) &&
           kPlain.serves(job.problem);
  }
};

void launch_plain(const OneRangePlan& plan, const core::Launch& launch);

}  // namespace rapt::cuda::decode
