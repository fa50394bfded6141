#include "cuda/runtime/prepared_job.hpp"

#include <chrono>
#include <numbers>

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/scheduler/wave_quantization.hpp"

namespace rapt::cuda {
namespace {

using core::ceil_div;
using core::lesser;

// Differs from call to call and from process to process, and looks like no ordinary data.
uint64_t random_word() {
  static std::atomic<uint64_t> state{
      static_cast<uint64_t>(std::chrono::system_clock::now().time_since_epoch().count())};
  uint64_t word = state.fetch_add(0x9E3779B97F4A7C15, std::memory_order_relaxed);
  for (int round = 0; round < 2; ++round) word = (word ^ word >> 32) * 0xD6E8FEB86659FD93;
  return word ^ word >> 32;
}

}  // namespace

PreparedJob::PreparedJob(const core::Problem& problem, const core::Tiling& tiling, void* workspace)
    : arena(workspace) {
  job.problem = problem;
  job.tiling = tiling;
  job.scale =
      static_cast<float>(problem.softcap != 0 ? problem.scale / problem.softcap : problem.scale);
  job.scale_log2 = static_cast<float>(problem.scale * std::numbers::log2e);
  job.softcap = static_cast<float>(problem.softcap);
  job.heads_reciprocal = 65536 / tiling.heads + 1;
  job.aligned_out = has_aligned_rows(problem.out, 16);
  job.out_is_half4 =
      job.aligned_out && problem.v_dim % 4 == 0 && bytes_of(problem.out.element) == 2;
  job.normalize_only = job.aligned_out && core::kNormalizeOnly.serves(problem);
  const int32_t page = problem.pages.page_size;
  job.run_keys = problem.keys.storage == core::Storage::paged ? page & -page : 1 << 30;
  job.lists_tiles = problem.lists && problem.lists.keys % tiling.keys == 0;
  job.scattered = problem.lists && !job.lists_tiles;
  if (problem.mask && !job.scattered) reserve_summary();
}

void PreparedJob::reserve_summary() {
  const core::Problem& problem = job.problem;
  const core::Mask& mask = problem.mask;
  const auto extent = [](int64_t stride, int64_t tiles) {
    return stride != 0 ? tiles : lesser<int64_t>(tiles, 1);
  };
  const int64_t queries = lesser<int64_t>(mask.queries, problem.queries.capacity);
  const int64_t keys = lesser<int64_t>(mask.keys, problem.keys.capacity);
  summary_ = {extent(mask.outer_stride, problem.batch),
              extent(mask.head_stride, job.tiling.head_groups),
              extent(mask.token_stride, ceil_div<int64_t>(queries, job.tiling.tokens)),
              extent(mask.dim_stride, ceil_div<int64_t>(keys, job.tiling.keys))};
  int64_t size = 1;
  const auto next_stride = [&size](int64_t count) {
    const int64_t stride = count > 1 ? size : 0;
    size *= count;
    return stride;
  };
  job.summary.key_tile_stride = static_cast<int32_t>(next_stride(summary_.key_tiles));
  job.summary.query_tile_stride = next_stride(summary_.query_tiles);
  job.summary.head_group_stride = next_stride(summary_.head_groups);
  job.summary.sequence_stride = next_stride(summary_.sequences);
  job.summary.kinds = arena.take<uint8_t>(size);
  const core::Element native =
      core::has_quantized_input(problem) ? dequantization_for(problem).element : problem.q.element;
  job.native_mask = mask.element == core::Element::boolean || mask.element == native;
  job.aligned_mask = job.native_mask && has_aligned_rows(mask, 2 * bytes_of(mask.element));
}

void PreparedJob::schedule(const core::Device& device, int workers, const OwnPlanning& own) {
  const core::Problem& problem = job.problem;
  // Each of the two L2 partitions keeps its own copy of what its multiprocessors read.
  plan_.machine = {.workers = workers, .cache_bytes = device.l2_bytes / 3, .combine_steps = 4.5F};
  if (core::kEqualLengths.serves(problem)) {
    const auto& [full_waves, last_wave] = job.schedule.uniform =
        core::plan_with_last_wave(problem, job.tiling, plan_.machine);
    const core::Counts total = job.schedule.uniform_total =
        last_wave.before + last_wave.counts(job.tiling);
    most_work_tiles_ = total.work_tiles;
    most_split_rows_ = total.split_rows;
    likely_splits_ = full_waves.splits > 1 ? full_waves.splits : last_wave.splits;
    plan_.partial_slots = total.partials;
  } else {
    job.schedule.run_count = problem.batch;
    job.schedule.runs = arena.take<core::Run>(int64_t{problem.batch} + 1);
    plans_itself_ = problem.batch <= own.most_sequences;
    plan_.reading_steps = own.reading_steps;
    plan_.cached_keys = static_cast<float>(plan_.machine.cache_bytes) /
                        static_cast<float>(core::bytes_of_key(problem));
    if (problem.keys.storage == core::Storage::paged && !plans_itself_)
      job.schedule.bad_pages = arena.take<uint64_t>(problem.batch);
    if (problem.batch > kPlanThreads && !plans_itself_)
      plan_.entries = arena.take<PlanEntry>(problem.batch);
    plan_.partial_slots = core::most_partials(problem, job.tiling, workers);
    most_split_rows_ = lesser(plan_.partial_slots / 2, problem.query_capacity() * problem.q_heads);
    likely_splits_ = plan_.most_splits = core::most_splits(problem, job.tiling);
    const int64_t tiles = core::most_tiles(problem, job.tiling);
    most_work_tiles_ = tiles * likely_splits_;
    if (core::splits_follow_batch(problem)) {
      most_work_tiles_ = lesser(most_work_tiles_, tiles + int64_t{core::kMaxWaves} * workers);
      likely_splits_ =
          static_cast<int>(lesser<int64_t>(likely_splits_, ceil_div<int64_t>(workers, tiles)));
    }
  }
  // The order of the combine's additions follows from this number.
  if (problem.batch_invariant) likely_splits_ = 1;
  reserve_partials(plan_.partial_slots);
}

void PreparedJob::reserve_partials(int64_t slots) {
  const int64_t real = job.problem.q.element == core::Element::f64 ? 8 : 4;
  job.partials.states = arena.take<char>(slots * 2 * real);
  job.partials.o_accum = arena.take<char>(slots * 4 * vecs_in_row(job) * real);
}

void PreparedJob::reserve_counters(int count) {
  job.counters = {arena.take<CounterWord>(count), random_word()};
}

}  // namespace rapt::cuda
