// The planning kernel. One CTA reads a ragged batch's lengths and writes its planned schedule:
// splits, order and numbering. Meanwhile the other CTAs check the page table, and fill the packed
// rows of no sequence.
#include <cub/block/block_reduce.cuh>

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/runtime/prepared_job.hpp"
#include "cuda/scheduler/page_check.cuh"

namespace rapt::cuda {
namespace {

// A longer batch keeps its own order: among so many sequences, the last wave hardly counts.
constexpr int kMostSorted = 1024;

constexpr int kPageParts = sizeof(*Schedule::bad_pages);

struct Arguments {
  Job job;
  PlanSettings settings;
  uint32_t page_ctas;  // after the planning CTA come so many that check pages, then those that fill
};

// In every thread.
template <int Threads, class T>
RAPT_DEVICE T sum_over_cta(const T& mine) {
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
    before = core::step_past(job.problem, index, before);
  }
  return sum_over_cta<Threads>(steps);
}

template <int Threads>
RAPT_DEVICE void choose_splits(const Job& job, const PlanSettings& settings, core::Range mine,
                               PlanEntry* entries, int64_t steps) {
  int64_t work_tiles = 0;
  bool may_split = false;
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index)
    may_split |= core::proportional_splits(entries[index].load, steps,
                                           core::kMaxWaves * settings.machine.workers) > 1;
  if (core::splits_follow_batch(job.problem) && settings.partial_slots > 0 &&
      __syncthreads_or(may_split)) {
    core::Forecasts forecasts;
#pragma unroll 1
    for (int index = mine.begin; index < mine.end; ++index)
      forecasts =
          forecasts + core::forecasts_of(entries[index].load, steps, settings.machine.workers);
    work_tiles = sum_over_cta<Threads>(forecasts).best_work_tiles(settings.machine.workers,
                                                                  settings.machine.combine_steps);
  }
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index) {
    core::Run& run = entries[index].run;
    run = core::make_run(job.problem, job.tiling, settings.machine, run.sequence, 1,
                         core::splits_of(job.problem, job.tiling, run.sequence, entries[index].load,
                                         steps, work_tiles));
  }
}

// Puts the sequences with the longest work tiles first.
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

// A warp takes the part of a sequence's entries that one byte of its word stands for.
RAPT_DEVICE void check_pages(const Job& job, uint32_t warp, uint32_t warps) {
#pragma unroll 1
  for (int64_t task = warp; task < int64_t{job.problem.batch} * kPageParts; task += warps) {
    // Where its queries lie changes the keys that a sequence reaches only if it is invalid anyway.
    const core::Sequence sequence =
        core::find_sequence(job.problem, static_cast<int32_t>(task / kPageParts), {});
    const bool bad = __any_sync(kWholeWarp, finds_bad_page<32, 16>(job.problem.pages, sequence,
                                                                   task % kPageParts, kPageParts));
    if (lane_id() == 0) reinterpret_cast<uint8_t*>(job.schedule.bad_pages)[task] = bad;
  }
}

template <int Threads>
__global__ __launch_bounds__(Threads, 1) void plan(const __grid_constant__ Arguments arguments) {
  __shared__ cub::Uninitialized<PlanEntry[Threads]> nearby;
  __shared__ uint16_t order[kMostSorted];
  const auto& [job, settings, page_ctas] = arguments;
  const int batch = job.problem.batch;
  PlanEntry* entries = settings.entries != nullptr ? settings.entries : nearby.Alias();
  const core::Range mine = sequences_of_thread<Threads>(batch);
  ptx::pdl_trigger_and_wait(arguments);
  if (blockIdx.x > 0) [[unlikely]] {
    constexpr int kWarps = Threads / 32;
    const uint32_t cta = blockIdx.x - 1;
    if (cta < page_ctas)
      check_pages(job, cta * kWarps + threadIdx.x / 32, page_ctas * kWarps);
    else
      fill_unowned_rows<Threads>(job.problem, cta - page_ctas, gridDim.x - 1 - page_ctas);
    return;
  }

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
  counts = scan_cta<Threads>(counts, total);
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
  const int threads = job.problem.batch <= 32 ? 32 : kPlanThreads;
  // The rest of the GPU is left to the attention kernel, which starts up meanwhile.
  const auto at_most = [&](int64_t wanted) {
    return static_cast<uint32_t>(
        core::lesser<int64_t>(wanted, core::greater(launch.device.multiprocessors / 4, 1)));
  };
  const int64_t page_warps =
      job.schedule.bad_pages != nullptr ? int64_t{job.problem.batch} * kPageParts : 0;
  const uint32_t page_ctas = at_most(core::ceil_div<int64_t>(page_warps, threads / 32));
  const uint32_t fill_ctas =
      job.problem.fills_unowned_rows() ? at_most(job.problem.queries.capacity) : 0;
  const Grid grid{1 + page_ctas + fill_ctas, threads};
  const Arguments arguments{job, settings, page_ctas};
  if (threads == 32)
    launch_kernel<plan<32>>(grid, arguments, launch);
  else
    launch_kernel<plan<kPlanThreads>>(grid, arguments, launch);
}

}  // namespace rapt::cuda
