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

// The L2 is coherent, so this may come before the earlier kernels have ended.
RAPT_DEVICE void prefetch_inputs(const core::PrefixPlan& plan) {
  constexpr int kEntriesInLine = 32;
  constexpr int kLines = 32;
  const core::Problem& problem = plan.problem;
  const auto prefetch = [](const core::Integers& values, int64_t offset, bool wanted) {
    ptx::prefetch_to_l2(static_cast<const int32_t*>(values.data) + (offset << values.wide),
                        values && wanted);
  };
  const int entry = threadIdx.x * kEntriesInLine;
  prefetch(problem.pages.entries,
           blockIdx.x * problem.pages.sequence_stride + entry * problem.pages.entries.stride,
           threadIdx.x < kLines && entry < plan.table_width);
  prefetch(problem.keys.lens, blockIdx.x * problem.keys.lens.stride, threadIdx.x == 0);
  prefetch(problem.queries.offsets, blockIdx.x * problem.queries.offsets.stride, threadIdx.x == 0);
}

RAPT_DEVICE void find_sharers(const core::PrefixPlan& plan, int32_t promise) {
  using Reduce = cub::BlockReduce<core::Sharers, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ cub::Uninitialized<Assignment> memory;
  Assignment& assigned = memory.Alias();
  const core::Range mine = sequences_of_thread<kThreads>(plan.problem.batch);
  const core::TokensBefore before = tokens_before<kThreads>(plan.problem, mine);
  const core::Sharers sharers =
      Reduce(storage).Reduce(plan.sharers_in(mine, before, promise), ::cuda::std::plus<>{});
  if (threadIdx.x == 0) assigned.all = plan.if_worthwhile(sharers);
  if (threadIdx.x == blockIdx.x) assigned.run = mine, assigned.before = before;
  __syncthreads();

  const auto thread = static_cast<int32_t>(threadIdx.x);
  plan.write_shared(assigned.all, {static_cast<int32_t>(blockIdx.x * kThreads + thread),
                                   static_cast<int32_t>(gridDim.x * kThreads)});
  plan.write_sequences(assigned.run, assigned.before, assigned.all, promise, {thread, kThreads},
                       [](bool found) { return __syncthreads_or(found) != 0; });
}

// It lets no kernel start before it has ended. The later steps can then read its lengths without
// waiting for each other, and end at once where they have no work.
__global__ void __launch_bounds__(kThreads)
    prefix_plan(const __grid_constant__ core::PrefixPlan plan) {
  prefetch_inputs(plan);
  ptx::fetch_argument(plan);
  ptx::pdl_wait();
  const int32_t promise = plan.promised_keys();
  if (plan.passes_through(promise)) [[likely]] {
#pragma unroll 1
    for (int32_t index = blockIdx.x; index < plan.problem.batch; index += gridDim.x)
      plan.pass_through(index, {static_cast<int32_t>(threadIdx.x), kThreads});
  } else {
    find_sharers(plan, promise);
  }
  __threadfence();
}

}  // namespace

void plan_prefix(const core::PrefixPlan& plan, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  launch_kernel<prefix_plan>({core::lesser(plan.problem.batch, kThreads), kThreads}, plan, launch);
}

}  // namespace rapt::cuda
