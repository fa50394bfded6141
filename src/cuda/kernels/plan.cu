// One block reads a ragged batch's lengths and writes its schedule: splits, order and numbering.
#include <cub/block/block_reduce.cuh>

#include "cuda/host/prepared_job.hpp"
#include "cuda/tile/batch_scan.cuh"

namespace rapt::cuda {
namespace {

// A longer batch keeps its own order: among so many, the last items are a small share of the whole.
constexpr int kMostSorted = 1024;

struct Arguments {
  Job job;
  PlanSettings settings;
};

// In every thread.
template <class T>
RAPT_DEVICE T sum_over_block(const T& mine) {
  using Reduce = cub::BlockReduce<T, kPlanThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ cub::Uninitialized<T> total;
  const T sum = Reduce(storage).Reduce(mine, [](const T& a, const T& b) { return a + b; });
  if (threadIdx.x == 0) total.Alias() = sum;
  __syncthreads();
  return total.Alias();
}

// Returns the batch's steps.
RAPT_DEVICE int64_t read_lengths(const Job& job, core::Range mine, PlanEntry* entries) {
  core::TokensBefore before = tokens_before<kPlanThreads>(job.problem, mine);
  int64_t steps = 0;
  for (int index = mine.begin; index < mine.end; ++index) {
    PlanEntry& entry = entries[index];
    entry.run.sequence = core::find_sequence(job.problem, index, before);
    entry.load = core::load_of(entry.run.sequence, job.tiling);
    steps += entry.load.steps();
    before = before + core::tokens_of(job.problem, index);
  }
  return sum_over_block(steps);
}

RAPT_DEVICE void choose_splits(const Job& job, const PlanSettings& settings, core::Range mine,
                               PlanEntry* entries, int64_t steps) {
  int64_t items = 0;
  if (core::splits_follow_batch(job.problem) && settings.partial_slots > 0) {
    core::Forecasts forecasts;
    for (int index = mine.begin; index < mine.end; ++index)
      forecasts = forecasts + core::forecasts_of(entries[index].load, steps, settings.machine.workers);
    items = sum_over_block(forecasts).best_items(settings.machine.workers);
  }
  core::Counts counts;
  for (int index = mine.begin; index < mine.end; ++index) {
    core::Run& run = entries[index].run;
    run = core::make_run(job.problem, job.tiling, settings.machine, run.sequence, 1,
                         core::splits_of(job.problem, job.tiling, run.sequence, entries[index].load, steps, items));
    counts = counts + run.counts(job.tiling);
  }
  // Only sequences that overlap, under bad prefix sums, can ask for more than the workspace has.
  if (sum_over_block(counts).partials <= settings.partial_slots) return;
  for (int index = mine.begin; index < mine.end; ++index) entries[index].run.splits = 1;
}

// Puts the sequences with the longest items first.
RAPT_DEVICE void sort(int batch, core::Range mine, const PlanEntry* entries, uint16_t* order) {
  __shared__ int64_t keys[kMostSorted];
  for (int index = mine.begin; index < mine.end; ++index)
    keys[index] = int64_t{entries[index].load.most_steps / entries[index].run.splits} * kMostSorted - index;
  __syncthreads();
  for (int index = mine.begin; index < mine.end; ++index) {
    int rank = 0;
    for (int other = 0; other < batch; ++other) rank += keys[other] > keys[index];
    order[rank] = index;
  }
  __syncthreads();
}

__global__ __launch_bounds__(kPlanThreads) void plan(const __grid_constant__ Arguments arguments) {
  __shared__ cub::Uninitialized<PlanEntry[kPlanThreads]> nearby;
  __shared__ uint16_t order[kMostSorted];
  const auto& [job, settings] = arguments;
  const int batch = job.problem.batch;
  PlanEntry* entries = settings.entries != nullptr ? settings.entries : nearby.Alias();
  const core::Range mine = sequences_of_thread<kPlanThreads>(batch);
  ptx::await_earlier_kernels();

  choose_splits(job, settings, mine, entries, read_lengths(job, mine, entries));
  const bool sorted = batch <= kMostSorted;
  if (sorted) sort(batch, mine, entries, order);
  const auto run_at = [&](int place) -> core::Run& { return entries[sorted ? order[place] : place].run; };

  core::Counts counts, total;
  for (int place = mine.begin; place < mine.end; ++place) counts = counts + run_at(place).counts(job.tiling);
  counts = scan_block<kPlanThreads>(counts, total);
  for (int place = mine.begin; place < mine.end; ++place) {
    core::Run run = run_at(place);
    run.before = counts;
    job.schedule.runs[place] = run;
    counts = counts + run.counts(job.tiling);
  }
  if (threadIdx.x == 0) job.schedule.runs[batch].before = total;
}

}  // namespace

void launch_plan(const Job& job, const PlanSettings& settings, const core::Launch& launch) {
  launch_kernel<plan>({1, kPlanThreads}, Arguments{job, settings}, launch);
}

}  // namespace rapt::cuda
