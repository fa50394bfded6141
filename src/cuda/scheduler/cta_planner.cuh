// Planning inside a persistent attention kernel, which saves a launch. Every CTA plans the whole
// batch, a thread for each sequence, and keeps a copy of the runs for itself. Between them, the
// CTAs also write them to the workspace for the combine.
//
// This code runs once, at about five cycles an instruction, before anything else can start. So it
// counts in 32 bits and estimates in floats, where the planning kernel serves any batch.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/prepared_job.hpp"
#include "cuda/scheduler/own_plan.cuh"

namespace rapt::cuda {

// In shared memory.
struct PlanScratch {
  static constexpr int kThreads = 256;  // that plan, and so the most sequences
  static constexpr int kWarps = kThreads / 32;

  // A sequence's work before splitting, in steps of one key tile.
  struct alignas(16) Load {
    float tiles;
    float mean_steps;
    float most_steps;
    float partial_steps;  // starting a work tile, and finishing it with a partial result
  };

  // What a sequence adds to the schedule, and its place there: the largest key comes first.
  struct alignas(16) Share {
    uint32_t sort_key;
    uint32_t work_tiles;
    uint32_t split_rows;
    uint32_t partials;
  };

  core::Run first_run;  // the one that holds the CTA's first work tile
  Load loads[kThreads];
  Share shares[kThreads];
  int64_t first_rows[kThreads];
  core::TokensBefore warp_tokens[kWarps];
  int32_t warp_ends[kWarps];  // past each warp's last sequence that has rows
  float times[kWarps];
};

// Whether some sequence may have enough queries for this launch. The whole CTA calls this. It is
// far quicker than planning.
RAPT_DEVICE bool may_serve_any(const core::Problem& problem) {
  bool any = false;
  if (static_cast<int>(threadIdx.x) < problem.batch) {
    const core::Span span =
        core::find_span(problem.queries, static_cast<int32_t>(threadIdx.x), false, 0);
    any = !span.valid || span.length >= problem.served.least;
  }
  return __syncthreads_or(any || problem.queries.back_to_back());
}

// PlanScratch::kThreads threads use it, from FirstThread on, with a named barrier of their own. It
// serves no key lists.
template <int FirstThread, int Barrier, int Keys>
class CtaPlanner {
  using Load = PlanScratch::Load;
  using Share = PlanScratch::Share;
  static constexpr int kThreads = PlanScratch::kThreads;
  static constexpr int kWarps = PlanScratch::kWarps;
  // Starting and finishing a work tile, and what each row of a partial result adds to that.
  static constexpr float kWorkTileSteps = 2.5F;
  static constexpr float kPartialStepsInRow = 2.F / 128;

 public:
  RAPT_DEVICE CtaPlanner(const Job& job, const PlanSettings& settings, PlanScratch& scratch)
      : job_(job), problem_(job.problem), settings_(settings), scratch_(scratch) {}

  // If it `waits`, it does so for the earlier kernels. After a barrier, the plan is ready and TMA
  // may write over the scratch.
  RAPT_DEVICE void make(OwnPlan& plan, core::Run* runs, bool waits) {
    // The key lengths are read last, so they are fetched ahead.
    const core::Integers& lens = problem_.keys.lens;
    ptx::prefetch_to_l2(
        static_cast<const char*>(lens.data) + index() * lens.stride * (lens.wide ? 8 : 4),
        lens && has_sequence());
    if (index() == 0) plan = {};
    if (waits) ptx::pdl_wait();
    read_sequence();
    end_ = __reduce_max_sync(kWholeWarp, scratch_.warp_ends[lane_id() % kWarps]);
    if (index() == 0) plan.runs = end_;
    const float splits_per_step = choose_splits();
    if (has_sequence()) make_run(splits_per_step, plan);
    sync();
    if (has_sequence()) place_run(plan, runs);
    ptx::fence_proxy_async();
  }

  // After make(), while the first tiles load. The grid shares the rows of each gap.
  RAPT_DEVICE void fill_unowned_rows() const {
    if (!problem_.fills_unowned_rows()) return;
    const core::Sequence& sequence = run_.sequence;
    core::RowGap gap{index() == 0 ? 0 : sequence.first_query_row, sequence.first_query_row};
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      fill_gap_of_each_lane(problem_, gap, blockIdx.x, gridDim.x);
      gap = {sequence.first_query_row + sequence.rows, next_row_};
    }
  }

 private:
  static RAPT_DEVICE int32_t index() { return static_cast<int32_t>(threadIdx.x) - FirstThread; }
  static RAPT_DEVICE uint32_t warp() { return (threadIdx.x - FirstThread) / 32; }
  static RAPT_DEVICE void sync() { ptx::named_sync(Barrier, kThreads); }
  RAPT_DEVICE bool has_sequence() const { return index() < problem_.batch; }
  RAPT_DEVICE core::Tiling tiling() const { return tiling_with<Keys>(job_); }

  RAPT_DEVICE core::TokensBefore scan_tokens() const {
    const auto join = [&](core::TokensBefore a, core::TokensBefore b) {
      return core::join(problem_, a, b);
    };
    core::TokensBefore own, before;
    if (has_sequence()) own = core::tokens_of(problem_, index());
    typename cub::WarpScan<core::TokensBefore>::TempStorage nothing;
    cub::WarpScan<core::TokensBefore>(nothing).ExclusiveScan(own, before, core::TokensBefore{},
                                                             join);
    if (lane_id() == 31) scratch_.warp_tokens[warp()] = join(before, own);
    sync();
#pragma unroll 1
    for (uint32_t other = 0; other < warp(); ++other)
      before = join(scratch_.warp_tokens[other], before);
    return before;
  }

  // Prefix sums that are all valid say by themselves where each sequence is, and need no scan.
  RAPT_DEVICE void read_sequence() {
    bool scans = problem_.queries.back_to_back() || problem_.keys.back_to_back();
#pragma unroll 1
    for (;; scans = true) {
      core::TokensBefore before;
      if (scans) [[unlikely]]
        before = scan_tokens();
      if (has_sequence()) {
        const core::Sequence& sequence = run_.sequence =
            core::find_sequence(problem_, index(), before);
        scratch_.loads[index()] = load_ = load_of(sequence);
        scratch_.first_rows[index()] = sequence.first_query_row;
      }
      const int end = __reduce_max_sync(kWholeWarp, run_.sequence.rows > 0 ? index() + 1 : 0);
      if (lane_id() == 0) scratch_.warp_ends[warp()] = end;
      if (!warp_uniform(ptx::named_sync_or(Barrier, kThreads, run_.sequence.invalid() && !scans)))
        break;
    }
    if (has_sequence())
      next_row_ = index() + 1 < problem_.batch ? scratch_.first_rows[index() + 1]
                                               : problem_.queries.capacity;
  }

  RAPT_DEVICE bool is_memory_bound() const {
    return settings_.reading_steps > 1 && reads_keys_once(job_, run_.sequence);
  }

  // The query in the middle stands for the mean.
  RAPT_DEVICE Load load_of(const core::Sequence& sequence) const {
    const auto real = [](int32_t value) { return static_cast<float>(value); };
    const float queries = real(sequence.queries);
    const float tokens = fminf(queries, real(job_.tiling.tokens));
    const float weight = is_memory_bound() ? real(settings_.reading_steps) : 1;
    const auto steps_until = [&](float end) {
      const float keys = fminf(end - 1 + real(sequence.band_end), real(sequence.keys.end)) -
                         fmaxf(end - tokens + real(sequence.band_begin), real(sequence.keys.begin));
      return ceilf(fmaxf(keys, 0) / Keys) * weight;
    };
    const float mean = steps_until((queries + tokens) / 2);
    const float rows = tokens * real(job_.tiling.heads);
    return {ceilf((queries - 0.5F) / real(job_.tiling.tokens)) * real(job_.tiling.head_groups),
            mean, fmaxf(mean, steps_until(queries)), kWorkTileSteps + kPartialStepsInRow * rows};
  }

  // Rounding down keeps the batch's work tiles within the candidate's count.
  RAPT_DEVICE float splits_of(const Load& load, float splits_per_step) const {
    const float most = fminf(load.mean_steps / 2, static_cast<float>(settings_.most_splits));
    return fmaxf(floorf(fminf(load.mean_steps * splits_per_step, most)), 1);
  }

  // Every lane adds in the same order, so all get the same bits.
  static RAPT_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    return value;
  }

  // In steps, by a whole warp. Only the long work tiles count for the waves, since the short ones
  // fill the gaps at the end. Their number and size follow from the moments of all sizes.
  RAPT_DEVICE float forecast(float splits_per_step) const {
    float total = 0, squares = 0, fourths = 0, longest = 0;
    bool splits_any = false;
#pragma unroll 1
    for (int other = lane_id(); other < end_; other += 32) {
      const Load load = scratch_.loads[other];
      const float splits = splits_of(load, splits_per_step);
      const float overhead = splits > 1 ? load.partial_steps : kWorkTileSteps;
      const float each = load.mean_steps / splits + overhead;
      const float steps = load.tiles * splits * each;
      total += steps;
      squares += steps * each;
      fourths += steps * each * each * each;
      longest = fmaxf(longest, ceilf((load.most_steps - 0.5F) / splits) + overhead);
      splits_any |= splits > 1;
    }
    const auto workers = static_cast<float>(settings_.machine.workers);
    squares = fmaxf(warp_sum(squares), 1);
    const float long_squared = fmaxf(warp_sum(fourths) / squares, 1);
    const float waves = ceilf(squares / long_squared / workers - 0.001F);
    longest = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(longest)));
    constexpr float kUnevenEnd = 0.15F;  // of a long work tile
    const float busy = fmaxf(waves * sqrtf(long_squared),
                             warp_sum(total) / workers + kUnevenEnd * sqrtf(long_squared));
    return fmaxf(longest, busy) +
           (__any_sync(kWholeWarp, splits_any) ? settings_.machine.combine_steps : 0);
  }

  // Each warp forecasts the batch's time for one count of work tiles, and the soonest wins. Splits
  // are rounded down, so a ragged batch may fill a wave best with a count above the workers'.
  // Returns the splits for each step of a work tile.
  RAPT_DEVICE float choose_splits() {
    const auto workers = static_cast<float>(settings_.machine.workers);
    float steps = 0;
    float reading = 0;
#pragma unroll 1
    for (int other = lane_id(); other < end_; other += 32) {
      const Load load = scratch_.loads[other];
      steps += load.tiles * load.mean_steps;
      if (load.tiles <= static_cast<float>(problem_.kv_heads))
        reading += load.tiles * load.mean_steps;
    }
    steps = fmaxf(warp_sum(steps), 1);
    // Otherwise there is little to overlap, and the longest work tiles must simply start first.
    constexpr float kLeastStepsToMix = 32;
    mixes_ = steps >= kLeastStepsToMix * workers && 8 * warp_sum(reading) >= steps;
    if (!core::splits_follow_batch(problem_)) return 0;

    const auto splits_per_step = [&](uint32_t candidate) {
      constexpr uint32_t kQuarterWaves[] = {0x06'05'04'00, 0x10'0C'0A'08};
      static_assert(kQuarterWaves[1] >> 24 == 4 * core::kMaxWaves && kWarps == 8);
      const uint32_t quarters = __byte_perm(kQuarterWaves[0], kQuarterWaves[1], candidate) & 0xFF;
      constexpr float kAgainstRounding = 0.9999F;
      return static_cast<float>(quarters) / 4 * kAgainstRounding * workers / steps;
    };
    constexpr float kMarginForMore = 0.005F;  // more work tiles must promise a little less time
    const float time =
        forecast(splits_per_step(warp())) * (1 + kMarginForMore * static_cast<float>(warp()));
    if (lane_id() == 0) scratch_.times[warp()] = time;
    sync();
    const uint32_t candidate = lane_id() % kWarps;
    const uint32_t bits = __float_as_uint(scratch_.times[candidate]) / kWarps * kWarps;
    return splits_per_step(__reduce_min_sync(kWholeWarp, bits + candidate) % kWarps);
  }

  RAPT_DEVICE void make_run(float splits_per_step, OwnPlan& plan) {
    const core::Sequence& sequence = run_.sequence;
    run_.splits = static_cast<int32_t>(splits_of(load_, splits_per_step));
    if (!core::splits_follow_batch(problem_)) [[unlikely]]
      run_.splits =
          core::lesser(core::fixed_splits(problem_, tiling(), sequence), settings_.most_splits);
    const auto head_groups = static_cast<float>(job_.tiling.head_groups);
    const float fitting =
        fmaxf(floorf(settings_.cached_keys / static_cast<float>(sequence.keys.size())), 1) *
        head_groups / static_cast<float>(problem_.kv_heads);
    const auto round_up = [](float value) { return fmaxf(ceilf(value - 0.001F), 1); };
    run_.swizzle_group =
        static_cast<int32_t>(round_up(head_groups / round_up(head_groups / fitting)));

    // The compute-bound sequences come first, and among each kind those with the longest work
    // tiles.
    constexpr float kMostSteps = (1 << 30) / 1024;
    const auto steps = static_cast<uint32_t>(
        fminf(load_.most_steps / static_cast<float>(run_.splits), kMostSteps));
    const bool leads = sequence.rows > 0 && !(mixes_ && is_memory_bound());
    const core::Counts counts = run_.counts(tiling());
    const Share share{uint32_t{leads} << 31 | (steps * 1024 + 1023 - index()),
                      static_cast<uint32_t>(counts.work_tiles),
                      static_cast<uint32_t>(counts.split_rows),
                      static_cast<uint32_t>(counts.partials)};
    scratch_.shares[index()] = share_ = share;
    atomicAdd(&plan.work_tiles, share.work_tiles);
    atomicAdd(&plan.compute_bound, leads ? share.work_tiles : 0);
  }

  // The sequences from end_ on have no rows, as a graph's padding has none, and stay where they
  // are.
  RAPT_DEVICE void place_run(const OwnPlan& plan, core::Run* runs) {
    Share before{};  // its key counts the earlier runs
#pragma unroll 4
    for (int other = 0; other < end_; ++other) {
      const Share share = scratch_.shares[other];
      if (share.sort_key <= share_.sort_key) continue;
      before = {before.sort_key + 1, before.work_tiles + share.work_tiles,
                before.split_rows + share.split_rows, before.partials + share.partials};
    }
    const uint32_t place = index() < end_ ? before.sort_key : index();
    run_.before = {before.work_tiles, before.split_rows, before.partials};
    if (plan.index_of(blockIdx.x) - before.work_tiles < share_.work_tiles)
      scratch_.first_run = run_;
    if (index() < end_) runs[place] = run_;
    if (place % gridDim.x != blockIdx.x) return;
    core::Run* to = job_.schedule.runs + place;
    *to = run_;
    if (static_cast<int>(place) + 1 == problem_.batch)
      to[1].before = {before.work_tiles + share_.work_tiles, before.split_rows + share_.split_rows,
                      before.partials + share_.partials};
  }

  const Job& job_;
  const core::Problem& problem_;
  const PlanSettings& settings_;
  PlanScratch& scratch_;
  core::Run run_;
  Load load_{};
  Share share_{};
  int64_t next_row_ = 0;  // where the next sequence starts
  int32_t end_ = 0;       // past the last sequence that has rows
  bool mixes_ = false;    // whether memory-bound work tiles are mixed among the others
};

}  // namespace rapt::cuda
