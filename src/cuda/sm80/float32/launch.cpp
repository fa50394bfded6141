#include "cuda/sm80/float32/launch.hpp"

#include <cstdlib>

#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda::float32 {
namespace {

using core::ceil_div;
using core::greater;
using core::lesser;

// In steps of one key tile.
constexpr float kStartSteps = 1.5F;
constexpr float kCombineSteps = 1.2F;
constexpr float kPlanSteps = 3;

// The lengths that a choice goes by. Under batch_invariant they are made up.
struct Lengths {
  int64_t batch = 64;
  int64_t queries = 64;
  int64_t keys = 1024;  // that a query sees

  explicit Lengths(const core::Problem& problem) {
    if (problem.batch_invariant) return;
    batch = problem.batch;
    queries = mean_length(problem, problem.queries);
    // A short packed call ends with its longest sequence.
    keys = lesser(2 * mean_length(problem, problem.keys), problem.keys.capacity);
    keys = lesser(keys, problem.left + problem.right + lesser<int64_t>(queries, 64));
    if (problem.lists) keys = core::listed_keys(problem.lists);
  }
};

// A variant and a tiling, and how long the call would take with them.
struct Choice {
  const Variant* variant = nullptr;
  core::Tiling tiling;
  int slices = 0;
  int workers = 0;
  int64_t tiles = 0;
  int splits = 0;  // where the tiles leave half of the workers idle; otherwise the planner chooses
  float cost = INFINITY;
  float unsplit_cost = INFINITY;

  Choice() = default;
  Choice(const Variant& of, const core::Tiling& tiled, int slice_count, const Lengths& lengths,
         const core::Device& device)
      : variant(&of), tiling(tiled), slices(slice_count) {
    workers = resident_ctas(device, of.shared_bytes(slices), of.resident_warps / warps());
    tiles = lengths.batch * tiling.head_groups * ceil_div<int64_t>(lengths.queries, tiling.tokens);
    const int64_t steps = greater<int64_t>(ceil_div<int64_t>(lengths.keys, of.keys), 1);
    const float waves = greater(static_cast<float>(tiles) / static_cast<float>(workers), 1.F);
    cost = unsplit_cost = waves * (kStartSteps + static_cast<float>(steps) * of.step_cost);
    if (2 * tiles > workers) return;
    const int64_t each = ceil_div(steps, lesser<int64_t>(workers / tiles, core::kMaxSplits));
    const float split_cost = kStartSteps + static_cast<float>(each) * of.step_cost + kCombineSteps;
    splits = split_cost < cost ? static_cast<int>(ceil_div(steps, each)) : 1;
    cost = lesser(cost, split_cost);
  }

  [[nodiscard]] int warps() const { return variant->row_warps * slices; }
};

Choice choose(Variants variants, const core::Problem& problem, const core::Device& device) {
  const Lengths lengths(problem);
  Choice best;
  for (const Variant& variant : variants) {
    const int slices = Slices(problem, variant.columns).all;
    if (slices > variant.most_slices || (problem.lists && !variant.serves_lists)) continue;
    if (best.variant != nullptr && variant.columns != best.variant->columns) break;
    // The first tiling wastes few rows of a long sequence, and the second reads the keys least.
    const int rows = 16 * variant.row_warps;
    const int heads = core::most_heads_in(problem, rows);
    for (const core::Tiling& tiling :
         {core::make_tiling(problem, rows, variant.keys),
          core::tiling_of(problem, heads, rows / heads, variant.keys)}) {
      const Choice choice(variant, tiling, slices, lengths, device);
      if (choice.cost < best.cost || (choice.cost == best.cost && choice.tiles < best.tiles))
        best = choice;
    }
  }
  // The workspace for partial results grows with a tile's rows, of which a decode fills few.
  if (!problem.batch_invariant)
    best.tiling.tokens =
        static_cast<int32_t>(core::clamp<int64_t>(problem.queries.capacity, 1, best.tiling.tokens));
  return best;
}

// The planning launch balances a ragged batch. That gains little where the batch is short, or has
// many waves of work tiles.
bool suits_padded_batch(const core::Problem& problem, const Choice& choice) {
  constexpr double kMostBytesOfShortBatch = 64e6;
  constexpr int64_t kManyWaves = 4;
  if (!kPaddedBatch.serves(problem)) return false;
  // Each query tile would have to check all the pages.
  if (problem.keys.storage == core::Storage::paged &&
      problem.queries.capacity > choice.tiling.tokens)
    return false;
  const double bytes = static_cast<double>(problem.keys.capacity) * problem.batch *
                       problem.kv_heads * core::bytes_of_key(problem);
  return problem.batch == 1 || bytes <= kMostBytesOfShortBatch ||
         choice.tiles >= kManyWaves * choice.workers;
}

// A short call of prompts. A sequence with more keys than queries might have to be split.
bool suits_packed_batch(const core::Problem& problem, const Choice& choice) {
  constexpr int32_t kMostSequences = 128;
  constexpr float kMostSteps = 20;
  return kPackedBatch.serves(problem) && problem.queries.storage == core::Storage::packed &&
         problem.batch <= kMostSequences && problem.keys.capacity <= problem.queries.capacity &&
         choice.unsplit_cost <= lesser(kMostSteps, choice.cost + kPlanSteps);
}

Planning planning_for(const core::Problem& problem, const Choice& choice) {
  if (core::kEqualLengths.serves(problem)) return Planning::shared;
  if (suits_padded_batch(problem, choice)) return Planning::padded_batch;
  return suits_packed_batch(problem, choice) ? Planning::packed_batch : Planning::shared;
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
  constexpr int64_t kMostKeysOfShortCall = 256;
  const bool is_short = choice.tiles <= choice.workers && !problem.batch_invariant;
  if (problem.keys.capacity <= (is_short ? kMostKeysOfShortCall : choice.tiling.keys))
    problem.mask = {};
  return problem;
}

template <class Condition>
bool holds_for_all_inputs(const core::Problem& problem, Condition holds) {
  return holds(problem.q) && holds(problem.k) && holds(problem.v) &&
         (!problem.has_qv() || holds(problem.qv));
}

class Call {
 public:
  Call(Variants variants, const core::Problem& problem, const core::Device& device, void* workspace)
      : choice_(choose(variants, problem, device)),
        planning_(planning_for(problem, choice_)),
        prepared_(as_scanned(problem, choice_), choice_.tiling, workspace) {
    Job& job = prepared_.job;
    job.problem = planning_ == Planning::padded_batch ? as_full_batch(problem) : problem;
    if (planning_ == Planning::packed_batch) {
      const int64_t slots = problem.queries.capacity / job.tiling.tokens + problem.batch + 1;
      job.schedule.uniform_total.work_tiles = slots * job.tiling.head_groups;
      return;
    }
    if (core::splits_follow_batch(problem) && core::kEqualLengths.serves(job.problem))
      job.problem.num_splits = choice_.splits;
    prepared_.schedule(device, choice_.workers);
    if (planning_ != Planning::padded_batch) return;
    job.problem = problem;
    for (core::Run* run : {&job.schedule.uniform.full_waves, &job.schedule.uniform.last_wave})
      run->sequence.keys = {0, run->splits * job.tiling.keys};
  }

  [[nodiscard]] size_t workspace_bytes() const { return prepared_.arena.used(); }

  void run(const core::Launch& launch) const {
    const Variant& variant = *choice_.variant;
    Grid grid = prepared_.grid(32 * choice_.warps(), variant.shared_bytes(choice_.slices));
    if (planning_ == Planning::packed_batch) grid.ctas = prepared_.job.work_tiles();
    prepared_.run(launch, [&] { variant.launch(grid, arguments(), launch); });
  }

 private:
  [[nodiscard]] Arguments arguments() const {
    using core::Element;
    const core::Problem& problem = prepared_.job.problem;
    const Slices slices(problem, choice_.variant->columns);
    const bool widens = !holds_for_all_inputs(
        problem, [](const core::View& input) { return input.element == Element::f32; });
    const bool aligned = holds_for_all_inputs(
        problem, [](const core::View& input) { return has_aligned_rows(input, 16); });
    Arguments arguments{
        .job = prepared_.job,
        .softcap = prepared_.job.softcap,
        .softcap_reciprocal = problem.softcap != 0 ? static_cast<float>(1 / problem.softcap) : 0,
        .dot_slices = slices.of_dots,
        .k_slices = slices.of_k,
        .widens = widens,
        .in_vectors = !widens && aligned && problem.qk_dim % 4 == 0 && problem.v_dim % 4 == 0,
        .out_in_pairs = problem.out.element == Element::f32 && problem.v_dim % 2 == 0 &&
                        has_aligned_rows(problem.out, 8),
        .modifies_every_tile = problem.softcap != 0 || problem.alibi_slopes ||
                               prepared_.job.scattered ||
                               (problem.mask && prepared_.job.summary.kinds == nullptr),
        .planning = planning_};
    arguments.job.scale = static_cast<float>(problem.scale);
    arguments.job.softcap = 0;
    return arguments;
  }

  Choice choice_;
  Planning planning_;
  PreparedJob prepared_;
};

}  // namespace

Slices::Slices(const core::Problem& problem, int columns) {
  const int of_v = ceil_div(problem.v_dim, columns);
  of_k = ceil_div(problem.qk_dim, columns);
  of_dots = of_k + (problem.has_qv() ? of_v : 0);
  all = greater(greater(of_dots, of_v), 1);
}

int64_t mean_length(const core::Problem& problem, const core::Tokens& tokens) {
  if (tokens.storage != core::Storage::packed) return tokens.capacity;
  return ceil_div<int64_t>(tokens.capacity, greater(problem.batch, 1));
}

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
