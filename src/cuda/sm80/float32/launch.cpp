#include "cuda/sm80/float32/launch.hpp"

#include <cstdlib>

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/scheduler/wave_quantization.hpp"
#include "cuda/sm80/float32/choice.hpp"

namespace rapt::cuda::float32 {
namespace {

using core::ceil_div;
using core::lesser;

static_assert(4 * kCountedWaves <= 3 * core::kMaxWaves, "rounded splits must fit the partials");

constexpr int64_t kMostKeysOfShortCall = 256;

// Beyond two rounds of a warp, a launch that lists a packed batch's tiles is the quicker.
constexpr int32_t kMostCountedPrompts = 64;
constexpr int32_t kMostCountedDecodes = 256;

// Without a plan, each query tile checks all its sequence's pages.
bool has_few_query_tiles(const core::Problem& problem, const Choice& choice) {
  constexpr int32_t kMostDecodeQueries = 8;
  return mean_length(problem, problem.queries) <=
         core::greater(choice.tiling.tokens, kMostDecodeQueries);
}

// Balancing a ragged batch gains little where the batch is short, or has many waves of work tiles.
bool suits_padded_batch(const core::Problem& problem, const Choice& choice) {
  constexpr double kMostBytesOfShortBatch = 64e6;
  constexpr int64_t kManyWaves = 4;
  if (!kPaddedBatch.serves(problem)) return false;
  if (problem.keys.capacity <= kMostKeysOfShortCall) return true;
  if (problem.keys.storage == core::Storage::paged && !has_few_query_tiles(problem, choice))
    return false;
  const double bytes = static_cast<double>(problem.keys.capacity) * problem.batch *
                       problem.kv_heads * core::bytes_of_key(problem);
  return problem.batch == 1 || bytes <= kMostBytesOfShortBatch ||
         choice.tiles >= kManyWaves * choice.workers;
}

// Prompts, in a call so short or a batch so large that planning would be much of its time. A
// sequence with more keys than queries might have to be split.
bool suits_packed_prompts(const core::Problem& problem, const Choice& choice) {
  constexpr float kMostSteps = 20;
  constexpr float kPlanSteps = 4;
  return kPackedPrompts.serves(problem) && problem.queries.storage == core::Storage::packed &&
         problem.keys.capacity <= problem.queries.capacity &&
         choice.unsplit_cost <= choice.cost + kPlanSteps &&
         (choice.unsplit_cost <= kMostSteps || problem.batch > kMostCountedPrompts);
}

// Decodes, whose work tiles need no sorting once they are split.
bool suits_counted_batch(const core::Problem& problem, const Choice& choice) {
  return kCountedBatch.serves(problem) && problem.batch <= kMostCountedDecodes &&
         has_few_query_tiles(problem, choice);
}

Planning planning_for(const core::Problem& problem, const Choice& choice) {
  if (core::kEqualLengths.serves(problem)) return Planning::equal_lengths;
  if (suits_packed_prompts(problem, choice))
    return problem.batch > kMostCountedPrompts ? Planning::listed_batch : Planning::counted_batch;
  if (suits_padded_batch(problem, choice)) return Planning::padded_batch;
  return suits_counted_batch(problem, choice) ? Planning::counted_batch : Planning::planned;
}

// The problem as if every query saw all the keys that there is room for.
core::Problem as_full_batch(core::Problem problem) {
  problem.queries.lens = problem.kv_starts = problem.q_offsets = {};
  problem.keys = {
      core::Storage::dense, lesser<int64_t>(problem.keys.capacity, core::kMaxTokens), {}, {}};
  problem.left = problem.right = core::kOpenWindow;
  problem.mask.queries = problem.mask.keys = core::kMaxTokens;
  return problem;
}

// The problem without its mask, where the mask scan would take longer than the tiles that it
// spares.
core::Problem as_scanned(core::Problem problem, const Choice& choice) {
  constexpr float kMostStepsOfTinyCall = 3.5F;
  const bool is_short = choice.tiles <= 2 * choice.workers && !problem.batch_invariant;
  if (problem.keys.capacity <= (is_short ? kMostKeysOfShortCall : choice.tiling.keys) ||
      (is_short && choice.cost <= kMostStepsOfTinyCall))
    problem.mask = {};
  return problem;
}

class Call {
 public:
  Call(Variants variants, const core::Problem& problem, const core::Device& device, void* workspace)
      : choice_(choose(variants, problem, device)),
        planning_(planning_for(problem, choice_)),
        prepared_(as_scanned(problem, choice_), choice_.tiling, workspace) {
    Job& job = prepared_.job;
    job.problem = planning_ == Planning::padded_batch ? as_full_batch(problem) : problem;
    if (planning_ >= Planning::counted_batch) {
      reserve_slots(device);
      return;
    }
    if (core::splits_follow_batch(problem) && core::kEqualLengths.serves(job.problem))
      job.problem.num_splits = choice_.splits;
    prepared_.schedule(device, choice_.workers);
    job.problem = problem;
    work_tiles_ = prepared_.most_work_tiles();
  }

  [[nodiscard]] size_t workspace_bytes() const { return prepared_.arena.used(); }

  void run(const core::Launch& launch) const {
    const Variant& variant = *choice_.variant;
    Grid grid = prepared_.grid(32 * choice_.warps(), variant.shared_bytes(choice_.slices));
    if (planning_ != Planning::planned) grid.ctas = work_tiles_;
    const Arguments all = arguments();
    prepared_.run(launch, [&] {
      if (packed_tiles_ != nullptr) launch_list_tiles(all, launch);
      variant.launch(grid, all, launch);
    });
  }

 private:
  // The query tiles that there may be, their further splits, and one slot with no work.
  void reserve_slots(const core::Device& device) {
    const core::Problem& problem = prepared_.job.problem;
    const core::Tiling& tiling = choice_.tiling;
    int64_t slots = core::most_tiles(problem, tiling) / tiling.head_groups;
    if (!suits_packed_prompts(problem, choice_)) most_splits_ = core::most_splits(problem, tiling);
    if (most_splits_ > 1) {
      prepared_.schedule(device, choice_.workers, {.most_sequences = problem.batch});
      slots = lesser(slots * most_splits_,
                     slots + ceil_div(kCountedWaves * choice_.workers, tiling.head_groups));
    }
    work_tiles_ = ++slots * tiling.head_groups;
    if (planning_ == Planning::listed_batch)
      packed_tiles_ = prepared_.arena.take<PackedTile>(slots);
  }

  [[nodiscard]] Arguments arguments() const {
    using core::Element;
    constexpr float kAboveRounding = 1.001F;  // which must not add splits beyond their slots
    const core::Problem& problem = prepared_.job.problem;
    const Slices slices(problem, choice_.variant->columns);
    Arguments arguments{
        .job = prepared_.job,
        .softcap = prepared_.job.softcap,
        .softcap_reciprocal = problem.softcap != 0 ? static_cast<float>(1 / problem.softcap) : 0,
        .dot_slices = slices.of_dots,
        .k_slices = slices.of_k,
        .widens = widens(problem),
        .in_vectors = in_vectors(problem),
        .out_in_pairs = problem.out.element == Element::f32 && problem.v_dim % 2 == 0 &&
                        has_aligned_rows(problem.out, 8),
        .modifies_every_tile = problem.softcap != 0 || problem.alibi_slopes ||
                               prepared_.job.scattered ||
                               (problem.mask && prepared_.job.summary.kinds == nullptr),
        .planning = planning_,
        .full_waves = {prepared_.job.schedule.uniform.full_waves, choice_.tiling},
        .last_wave = {prepared_.job.schedule.uniform.last_wave, choice_.tiling},
        .by_head_groups = Divisor(choice_.tiling.head_groups),
        .by_tokens = Divisor(choice_.tiling.tokens),
        .slots = static_cast<int32_t>(work_tiles_ / choice_.tiling.head_groups),
        .most_splits = most_splits_,
        .most_seen_keys = static_cast<uint32_t>(lesser<int64_t>(
            problem.left + problem.right + choice_.tiling.tokens, core::kMaxTokens)),
        .share_of_worker = static_cast<float>(choice_.tiling.head_groups) /
                           static_cast<float>(choice_.workers) * kAboveRounding,
        .packed_tiles = packed_tiles_};
    arguments.job.scale = static_cast<float>(problem.scale);
    arguments.job.softcap = 0;
    return arguments;
  }

  Choice choice_;
  Planning planning_;
  PreparedJob prepared_;
  int64_t work_tiles_ = 0;
  int32_t most_splits_ = 1;
  PackedTile* packed_tiles_ = nullptr;
};

}  // namespace

core::Support can_count_and_mask(const core::Problem& problem) {
  const int64_t splits = core::clamp(problem.num_splits, 1, core::kMaxSplits);
  if (problem.query_capacity() * problem.q_heads * splits > INT32_MAX)
    return core::Support::cannot("it needs fewer than 2^31 rows, counting each split");
  if (std::abs(problem.mask.dim_stride) > INT32_MAX)
    return core::Support::cannot("it needs a mask whose keys are under 2^31 elements apart");
  return {};
}

size_t workspace_bytes(Variants variants, const core::Problem& problem,
                       const core::Device& device) {
  return Call(variants, problem, device, nullptr).workspace_bytes();
}

void launch(Variants variants, const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  Call(variants, problem, launch.device, launch.workspace).run(launch);
}

}  // namespace rapt::cuda::float32
