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
template <int Threads, class T>
RAPT_DEVICE T sum_over_block(const T& mine) {
  using Reduce = cub::BlockReduce<T, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ cub::Uninitialized<T> total;
  const T sum = Reduce(storage).Reduce(mine, [](const T& a, const T& b) { return a + b; });
  if (threadIdx.x == 0) total.Alias() = sum;
  __syncthreads();
  const T result = total.Alias();
  __syncthreads();
  return result;
}

// Returns the batch's steps.
template <int Threads>
RAPT_DEVICE int64_t read_lengths(const Job& job, core::Range mine, PlanEntry* entries) {
  core::TokensBefore before = tokens_before<Threads>(job.problem, mine);
  int64_t steps = 0;
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index) {
    PlanEntry& entry = entries[index];
    memset(&entry, 0, sizeof entry);  // its padding is copied too
    entry.run.sequence = core::find_sequence(job.problem, index, before);
    entry.load = core::load_of(entry.run.sequence, job.tiling);
    steps += entry.load.steps();
    before = before + core::tokens_of(job.problem, index);
  }
  return sum_over_block<Threads>(steps);
}

template <int Threads>
RAPT_DEVICE void choose_splits(const Job& job, const PlanSettings& settings, core::Range mine,
                               PlanEntry* entries, int64_t steps) {
  int64_t items = 0;
  bool may_split = false;
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index)
    may_split |= core::share_of_splits(entries[index].load, steps,
                                       core::kMaxWaves * settings.machine.workers) > 1;
  if (core::splits_follow_batch(job.problem) && settings.partial_slots > 0 &&
      __syncthreads_or(may_split)) {
    core::Forecasts forecasts;
#pragma unroll 1
    for (int index = mine.begin; index < mine.end; ++index)
      forecasts =
          forecasts + core::forecasts_of(entries[index].load, steps, settings.machine.workers);
    items = sum_over_block<Threads>(forecasts).best_items(settings.machine.workers,
                                                          settings.machine.combine_steps);
  }
  core::Counts counts;
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index) {
    core::Run& run = entries[index].run;
    run = core::make_run(
        job.problem, job.tiling, settings.machine, run.sequence, 1,
        core::splits_of(job.problem, job.tiling, run.sequence, entries[index].load, steps, items));
    counts = counts + run.counts(job.tiling);
  }
  // Only sequences that overlap, under bad prefix sums, can ask for more than the workspace has.
  if (!job.problem.queries.offsets ||
      sum_over_block<Threads>(counts.partials) <= settings.partial_slots)
    return;
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index) entries[index].run.splits = 1;
}

// Puts the sequences with the longest items first.
RAPT_DEVICE void sort(int batch, core::Range mine, const PlanEntry* entries, uint16_t* order) {
  __shared__ int64_t keys[kMostSorted];
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index)
    keys[index] =
        int64_t{entries[index].load.most_steps / entries[index].run.splits} * kMostSorted - index;
  __syncthreads();
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index) {
    int rank = 0;
    for (int other = 0; other < batch; ++other) rank += keys[other] > keys[index];
    order[rank] = index;
  }
  __syncthreads();
}

template <int Threads>
__global__ __launch_bounds__(Threads) void plan(const __grid_constant__ Arguments arguments) {
  __shared__ cub::Uninitialized<PlanEntry[Threads]> nearby;
  __shared__ uint16_t order[kMostSorted];
  const auto& [job, settings] = arguments;
  const int batch = job.problem.batch;
  PlanEntry* entries = settings.entries != nullptr ? settings.entries : nearby.Alias();
  const core::Range mine = sequences_of_thread<Threads>(batch);
  ptx::await_earlier_kernels(arguments);

  choose_splits<Threads>(job, settings, mine, entries, read_lengths<Threads>(job, mine, entries));
  const bool sorted = batch <= kMostSorted;
  if (sorted) sort(batch, mine, entries, order);
  const auto run_at = [&](int place) -> core::Run& {
    return entries[sorted ? order[place] : place].run;
  };

  core::Counts counts, total;
#pragma unroll 1
  for (int place = mine.begin; place < mine.end; ++place)
    counts = counts + run_at(place).counts(job.tiling);
  counts = scan_block<Threads>(counts, total);
#pragma unroll 1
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
  // One warp sums and scans in half the instructions.
  if (job.problem.batch <= 32)
    launch_kernel<plan<32>>({1, 32}, Arguments{job, settings}, launch);
  else
    launch_kernel<plan<kPlanThreads>>({1, kPlanThreads}, Arguments{job, settings}, launch);
}

}  // namespace rapt::cuda
