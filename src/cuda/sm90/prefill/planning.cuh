// How the Hopper prefill plans a ragged batch: two consumer warpgroups do it, while the tile
// scheduler rehearses.
#pragma once

#include "cuda/sm90/prefill/shared_storage.cuh"

namespace rapt::cuda::sm90 {

inline constexpr int kPlannerBarrier =
    8;  // after the ping-pong's and the converters' named barriers

RAPT_DEVICE core::Run* own_runs(const Arguments& arguments) {
  return arguments.own_runs + hint::no_hoist(blockIdx.x) * arguments.job.problem.batch;
}

// Whether a launch behind a step's decodes can end at once, as it mostly can. The whole CTA calls
// this. The next kernel waits for this one alone, so one thread stays until the decodes have ended.
RAPT_DEVICE bool has_only_decodes(const Arguments& arguments) {
  const Job& job = arguments.job;
  if (may_serve_any(job.problem)) return false;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    job.schedule.runs[job.schedule.run_count].before = {};
    ptx::pdl_wait();
  }
  return true;
}

// The first two consumer warpgroups call this.
template <KernelTraits Traits>
RAPT_DEVICE void plan_batch(const Arguments& arguments, SharedStorage<Traits>& shared) {
  constexpr int kFirstThread = 128;
  CtaPlanner<kFirstThread, kPlannerBarrier, Traits.keys> planner(arguments.job, arguments.plan,
                                                                 shared.plan_scratch());
  planner.make(shared.plan, own_runs(arguments), !arguments.follows_decodes);
  shared.planned.arrive();
  planner.fill_unowned_rows();
}

// The run that holds a work tile. `index` comes as the CTA's draw number `at`, and becomes the work
// tile's number in the schedule.
template <KernelTraits Traits>
RAPT_DEVICE const core::Run& find_own_run(const Arguments& arguments, SharedStorage<Traits>& shared,
                                          uint32_t at, uint32_t& index) {
  index = shared.plan.index_of(index);
  if (at == 0) return shared.plan_scratch().first_run;
  return core::find_run(own_runs(arguments), shared.plan.runs, &core::Counts::work_tiles, index);
}

}  // namespace rapt::cuda::sm90
