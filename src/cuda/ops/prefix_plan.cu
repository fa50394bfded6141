// Planning a shared prefix. Every CTA reads all the lengths, a run of sequences to each thread, and
// all reach the same answer. CTA n then compares the pages of thread n's run, and writes its part.
#include <cub/block/block_reduce.cuh>

#include "cuda/ops/prefix_plan.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/scheduler/batch_scan.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 256;

struct Assignment {
  core::Sharers all;
  core::Range run;
  core::TokensBefore before;
};

__global__ void __launch_bounds__(kThreads)
    prefix_plan(const __grid_constant__ core::PrefixPlan plan) {
  using Reduce = cub::BlockReduce<core::Sharers, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ cub::Uninitialized<Assignment> memory;
  Assignment& assigned = memory.Alias();
  const core::Range mine = sequences_of_thread<kThreads>(plan.problem.batch);
  ptx::pdl_trigger_and_wait(plan);

  const int32_t promise = plan.promised_keys();
  const core::TokensBefore before = tokens_before<kThreads>(plan.problem, mine);
  core::Sharers sharers;
  if (promise > 0)
    sharers = Reduce(storage).Reduce(plan.sharers_in(mine, before, promise), ::cuda::std::plus<>{});
  if (threadIdx.x == 0) assigned.all = plan.if_worthwhile(sharers);
  if (threadIdx.x == blockIdx.x) assigned.run = mine, assigned.before = before;
  __syncthreads();

  const auto thread = static_cast<int32_t>(threadIdx.x);
  plan.write_shared(assigned.all, {static_cast<int32_t>(blockIdx.x * kThreads + thread),
                                   static_cast<int32_t>(gridDim.x * kThreads)});
  plan.write_sequences(assigned.run, assigned.before, assigned.all, promise, {thread, kThreads},
                       [](bool found) { return __syncthreads_or(found) != 0; });
}

}  // namespace

void plan_prefix(const core::PrefixPlan& plan, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  launch_kernel<prefix_plan>({core::lesser(plan.problem.batch, kThreads), kThreads}, plan, launch);
}

}  // namespace rapt::cuda
