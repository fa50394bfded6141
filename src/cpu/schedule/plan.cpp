#include "cpu/schedule/plan.hpp"

#include <algorithm>
#include <numeric>

#include "cpu/schedule/remainder.hpp"

namespace rapt::cpu {
namespace {

using core::ceil_div;
using core::Problem;
using core::Tiling;

constexpr int32_t kTileBytes = 384 << 10;  // of queries and outputs
constexpr int32_t kMaxSpannedRows = 64;

int64_t count_tiles(const Batch& batch, const Tiling& tiling) {
  int64_t tiles = 0;
  for (const core::Run& run : batch.runs)
    tiles += int64_t{run.copies} * ceil_div(run.sequence.queries, tiling.tokens);
  return tiles * tiling.head_groups;
}

// A tile's height is only a wish here. It may double, to keep a KV head's query heads together and
// to fill its vectors.
Tiling tiling_near(const Problem& problem, const Routines& routines, int32_t rows) {
  const int32_t most_rows = std::min(2 * rows, kMostTileRows);
  int32_t heads = std::min(problem.group(), most_rows);
  while (problem.group() % heads != 0) --heads;
  const int32_t step = tokens_per_step(routines.lanes, heads);
  int32_t tokens = step * heads <= most_rows ? std::max(rows / heads / step, 1) * step
                                             : std::max(rows / heads, 1);
  if (const int32_t sharing = queries_per_list(problem); sharing != core::kMaxTokens) {
    if (sharing <= most_rows / heads) tokens = sharing;
    while (sharing % tokens != 0) --tokens;
  }
  return core::tiling_of(problem, heads, tokens, kTileKeys);
}

// Tall tiles stage K and V least often. Under batch_invariant nothing else may have a say.
Tiling choose_tiling(const Problem& problem, const Routines& routines, const Batch& batch,
                     int workers) {
  const int32_t real_bytes = problem.q.element == core::Element::f64 ? 8 : 4;
  const int32_t row_bytes = std::max(pair_dims(problem), 1) * real_bytes;
  int32_t panels = std::clamp(kTileBytes / row_bytes / routines.panel_rows, 2,
                              kMostTileRows / routines.panel_rows);
  const auto tiling_of_panels = [&] {
    return tiling_near(problem, routines, panels * routines.panel_rows);
  };
  Tiling tiling = tiling_of_panels();
  if (problem.batch_invariant || batch.longest.queries == 0) return tiling;

  // Enough tiles that the workers end together, while they stay tall enough to be efficient.
  while (workers > 1 && panels >= 4 && count_tiles(batch, tiling) < workers) {
    panels /= 2;
    tiling = tiling_of_panels();
  }
  return tiling;
}

// Tiles of like height, in place of full tiles and a sliver. Each fills whole vectors, unless each
// has a worker to itself: then only the tallest counts.
int32_t even_tokens(const Job& job, const Routines& routines, const Batch& batch, int workers) {
  const auto [queries, keys] = batch.longest;
  const Tiling& tiling = job.tiling;
  if (job.problem->batch_invariant || job.problem->lists.list_stride != 0 || queries == 0)
    return tiling.tokens;
  const int32_t tiles = ceil_div(queries, tiling.tokens);
  const int32_t remainder = tiles > 1 ? remainder_queries(job, routines.lanes, queries, keys) : 0;
  const int32_t even = ceil_div(queries - remainder, tiles);
  const int32_t filled = count_tiles(batch, tiling) <= workers
                             ? core::round_up(even * tiling.heads, routines.lanes) / tiling.heads
                             : core::round_up(even, tokens_per_step(routines.lanes, tiling.heads));
  return std::min(tiling.tokens, filled);
}

// Where a token's KV heads are adjacent, a decode tile spans several, and so reads memory in order.
// So it does for small heads over few keys, which take little longer than setting a tile up.
// No row's arithmetic changes, except that a mask is scanned for all of a tile's heads at once.
Tiling span_kv_heads(const Problem& problem, const Batch& batch, int workers, Tiling tiling) {
  constexpr int32_t kSmallHead = 16;
  constexpr int32_t kFewKeys = 512;
  const bool is_brief = problem.qk_dim <= kSmallHead && batch.longest.keys <= kFewKeys;
  if ((std::abs(problem.k.head_stride) >= std::abs(problem.k.token_stride) && !is_brief) ||
      problem.lists.head_stride != 0 || (problem.batch_invariant && problem.mask.head_stride != 0))
    return tiling;
  // Threads that share out a token's heads read little faster than one, so keys are split first.
  // One thread combines the partials, so where the splits are many they must be longer.
  const int32_t split_keys = std::clamp(workers / 4, 1, 4) * kTileKeys;
  int64_t most_splits = 0;
  for (const core::Run& run : batch.runs) {
    const int32_t splits = core::splits_follow_batch(problem)
                               ? keys_walked(problem, run.sequence.keys) / split_keys
                               : 1;
    most_splits += int64_t{run.copies} * std::max(splits, 1);
  }
  const int32_t head_rows = std::max(batch.longest.queries, 1) * problem.group();
  for (int32_t heads = std::min(problem.kv_heads, kMaxSpannedRows / head_rows); heads > 1; --heads)
    if (problem.kv_heads % heads == 0 && most_splits * (problem.kv_heads / heads) >= workers)
      return core::tiling_of(problem, heads * problem.group(), tiling.tokens, kTileKeys);
  return tiling;
}

constexpr int32_t kStepsPerKeyTile = 4;

// A run's load in steps of equal cost, since a short tile gets through its keys sooner. A step is a
// fraction of the tallest tile's key tile, to match what starting and finishing a work tile cost
// here.
core::Load load_of(const core::Run& run, const Job& job) {
  const core::Load load = core::load_of(run.sequence, job.tiling);
  const int32_t rows = std::min(run.sequence.queries, job.tiling.tokens) * job.tiling.heads;
  const auto scaled = [&](int64_t steps) {
    return static_cast<int32_t>(ceil_div<int64_t>(steps * kStepsPerKeyTile * (rows + kRowsPerRead),
                                                  job.tile_rows + kRowsPerRead));
  };
  return {load.tiles * run.copies, scaled(load.mean_steps), scaled(load.most_steps)};
}

// Cores seldom run equally fast, so long work tiles are split until the last to end holds nobody up
// long. 0 where they would be too few to even out.
int64_t work_tiles_to_end_together(int64_t steps, int workers) {
  constexpr int64_t kWorkTilesPerWorker = 16;
  constexpr int64_t kMostWorkTiles = 128;  // bounds the partial results
  constexpr int32_t kLeastSteps = 8 * kStepsPerKeyTile;
  const int64_t work_tiles =
      std::min({kWorkTilesPerWorker * workers, kMostWorkTiles, steps / kLeastSteps});
  return work_tiles >= kWorkTilesPerWorker / 2 * workers ? work_tiles : 0;
}

// The fewest tokens in a piece of a prefill tile, or 0 if tiles stay whole. Each piece reads the
// keys again, so pieces of one panel pay only for a prompt's, when tiles outnumber workers.
int32_t least_piece_tokens(const Routines& routines, const Batch& batch, const Plan& plan) {
  const Job& job = plan.job;
  if (plan.workers == 1 || job.problem->batch_invariant) return 0;
  const int32_t heads = job.tiling.heads;
  const int32_t fewest_panels =
      batch.longest.is_prompt() && count_tiles(batch, job.tiling) > plan.workers ? 1 : 2;
  for (int32_t panels = 2; panels >= fewest_panels; --panels) {
    const int32_t tokens = core::round_up(ceil_div(panels * routines.panel_rows, heads),
                                          tokens_per_step(routines.lanes, heads));
    if (job.tile_rows >= 2 * tokens * heads) return tokens;
  }
  return 0;
}

// Pieces need no partial results, so where they can even out the workers they beat split keys.
bool has_enough_pieces(const Plan& plan, int32_t piece_tokens) {
  constexpr int64_t kPiecesPerOtherWorker = 6;   // each may idle for half a piece at the end
  constexpr int32_t kMostKeys = 16 * kTileKeys;  // beyond it, reading keys again costs the more
  if (piece_tokens == 0 || plan.runs.size() != 1) return false;
  const Job& job = plan.job;
  const core::Run& run = plan.runs.front();
  const int64_t pieces_per_tile = job.tile_rows / (piece_tokens * job.tiling.heads);
  return !job.decodes(run.sequence) && keys_walked(*job.problem, run.sequence.keys) <= kMostKeys &&
         load_of(run, job).tiles * pieces_per_tile >= kPiecesPerOtherWorker * (plan.workers - 1);
}

void split_and_order(const Problem& problem, int32_t piece_tokens, Plan& plan) {
  const Tiling& tiling = plan.job.tiling;
  int64_t steps = 0;
  int64_t work_tiles = 0;
  if (plan.workers > 1 && core::splits_follow_batch(problem)) {
    for (const core::Run& run : plan.runs) steps += load_of(run, plan.job).steps();
    core::Forecasts forecasts;
    for (const core::Run& run : plan.runs)
      forecasts = forecasts + core::forecasts_of(load_of(run, plan.job), steps, plan.workers);
    work_tiles = std::max(
        has_enough_pieces(plan, piece_tokens) ? 0 : forecasts.best_work_tiles(plan.workers),
        work_tiles_to_end_together(steps, plan.workers));
  }
  const core::Machine machine{plan.workers, plan.workers * kCacheBytesPerWorker};
  std::vector<std::pair<int32_t, core::Run>> by_length;
  by_length.reserve(plan.runs.size());
  for (const core::Run& run : plan.runs) {
    const core::Load load = load_of(run, plan.job);
    const int32_t key_tiles = tiling.tiles_walked(run.sequence.keys).size();
    const int32_t splits =
        std::min(core::splits_of(problem, tiling, run.sequence, load, steps, work_tiles),
                 std::max(key_tiles, 1));
    by_length.emplace_back(
        load.most_steps / splits,
        core::make_run(problem, tiling, machine, run.sequence, run.copies, splits));
  }
  // The longest work tiles go first, so that short ones fill the end.
  std::sort(by_length.begin(), by_length.end(),
            [](const auto& a, const auto& b) { return a.first > b.first; });
  for (size_t index = 0; index < plan.runs.size(); ++index) {
    core::Run& run = plan.runs[index] = by_length[index].second;
    run.before = plan.totals;
    plan.totals = plan.totals + run.counts(tiling);
  }
}

core::WorkTile scheduled_work(const Plan& plan, int64_t work_tile) {
  const auto count = static_cast<int32_t>(plan.runs.size());
  return core::find_work(
      *plan.job.problem, plan.job.tiling,
      core::find_run(plan.runs.data(), count, &core::Counts::work_tiles, work_tile), work_tile);
}

// In keys, for each of the work tile's heads.
int64_t cost_of(const Job& job, const core::WorkTile& work, core::Range queries) {
  queries.end = std::min(queries.end, work.sequence.queries);
  if (queries.empty()) return 0;
  const int64_t mean_keys = keys_walked(
      *job.problem,
      core::seen_by(*job.problem, work.sequence, std::midpoint(queries.begin, queries.end - 1)));
  return queries.size() * (mean_keys / work.splits + kKeysPerRow);
}

// Cuts the last prefill work tiles into pieces, each a worker's share of what is then left. So the
// workers end together, even if they start late or run at different speeds.
void cut_last_work_tiles(const Routines& routines, int32_t least, Plan& plan) {
  const Job& job = plan.job;
  const int32_t step = tokens_per_step(routines.lanes, job.tiling.heads);
  plan.whole_tiles = plan.totals.work_tiles;
  if (least == 0) return;
  constexpr int64_t kCutTilesPerWorker = 4;
  plan.whole_tiles -= std::min<int64_t>(plan.totals.work_tiles, kCutTilesPerWorker * plan.workers);
  int64_t cost_left = 0;
  for (int64_t work_tile = plan.whole_tiles; work_tile < plan.totals.work_tiles; ++work_tile) {
    const core::WorkTile work = scheduled_work(plan, work_tile);
    cost_left += cost_of(job, work, work.queries);
  }
  for (int64_t work_tile = plan.whole_tiles; work_tile < plan.totals.work_tiles; ++work_tile) {
    const core::WorkTile work = scheduled_work(plan, work_tile);
    // From the end, where causal rows are longest. Cuts leave whole vectors before them.
    for (core::Range left = work.queries; !left.empty();) {
      const int32_t valid = std::min(left.end, work.sequence.queries) - left.begin;
      int32_t kept = job.decodes(work.sequence) ? 0 : (valid - least) / step * step;
      const auto piece = [&] { return core::Range{left.begin + kept, left.end}; };
      while (kept >= least && cost_of(job, work, piece()) * plan.workers < cost_left) kept -= step;
      if (kept < least) kept = 0;
      plan.pieces.push_back({work_tile, piece()});
      cost_left -= cost_of(job, work, piece());
      left.end = left.begin + kept;
    }
  }
}

// A work tile of tiny sequences has as many KV heads as leaves each worker several. They are too
// alike to split or to order.
void plan_tiny(const Problem& problem, Batch batch, Plan& plan) {
  constexpr int64_t kWorkTilesPerOtherWorker = 8;
  const int64_t wanted = kWorkTilesPerOtherWorker * (plan.workers - 1);
  int32_t heads = std::min(problem.kv_heads, kMaxSpannedRows);
  while (heads > 1 && (problem.kv_heads % heads != 0 ||
                       int64_t{problem.batch} * (problem.kv_heads / heads) < wanted))
    --heads;
  const Tiling& tiling = plan.job.tiling =
      core::tiling_of(problem, heads * problem.group(), batch.longest.queries, kTileKeys);
  plan.runs = std::move(batch.runs);
  for (core::Run& run : plan.runs) {
    run.before = plan.totals;
    plan.totals = plan.totals + run.counts(tiling);
  }
  plan.whole_tiles = plan.totals.work_tiles;
}

void plan_main_loops(const Problem& problem, const Routines& routines, Phase phase, Batch batch,
                     Plan& plan) {
  Job& job = plan.job;
  // Choose the tiles' shape, and which sequences run the decode code.
  job.tiling = choose_tiling(problem, routines, batch, plan.workers);
  const int32_t few_queries = decode_queries(problem, routines, batch.longest);
  const bool all_short = batch.longest.queries <= few_queries;
  // A prefill hands its short sequences to the decode code. Forced on a batch of nothing else, it
  // runs its own, unless a sequence's bits must be the same in every batch.
  job.decode_queries = phase == Phase::decode ? core::kMaxTokens : few_queries;
  if (phase == Phase::prefill && all_short && !problem.batch_invariant) job.decode_queries = 0;
  job.tiling.tokens = even_tokens(job, routines, batch, plan.workers);
  if (phase == Phase::decode && all_short)
    job.tiling = span_kv_heads(problem, batch, plan.workers, job.tiling);
  job.tile_rows = std::min(batch.longest.queries, job.tiling.tokens) * job.tiling.heads;
  // Balance the load: split long keys, order the work tiles, and cut the last ones into pieces.
  const int32_t piece_tokens = least_piece_tokens(routines, batch, plan);
  plan.runs = std::move(batch.runs);
  split_and_order(problem, piece_tokens, plan);
  cut_last_work_tiles(routines, piece_tokens, plan);
}

// Taking a task costs as much as a small one, and neighbouring tasks' memory is often adjacent.
int64_t tasks_per_turn(const Plan& plan, Longest longest) {
  constexpr int64_t kTurnsPerWorker = 64;
  constexpr int64_t kMostTasks = 64;
  if (std::max(longest.queries, longest.keys) > kTileKeys) return 1;
  return std::clamp<int64_t>(plan.tasks() / (kTurnsPerWorker * plan.workers), 1, kMostTasks);
}

}  // namespace

core::WorkTile Plan::work(int64_t task) const {
  if (task < whole_tiles) return scheduled_work(*this, task);
  const Piece& piece = pieces[static_cast<size_t>(task - whole_tiles)];
  return narrowed(job, scheduled_work(*this, piece.work_tile), piece.queries);
}

core::SplitRow Plan::split_row(int64_t row) const {
  const auto count = static_cast<int32_t>(runs.size());
  return core::find_split_row(
      job.tiling, core::find_run(runs.data(), count, &core::Counts::split_rows, row), row);
}

Plan make_plan(const Problem& problem, const Routines& routines, Phase phase, int threads) {
  const core::Features features = core::features_of(problem);
  Batch batch = find_batch(problem, core::kEqualLengths.features.includes(features));
  Plan plan;
  plan.workers = count_workers(problem, routines, batch, threads);
  Job& job = plan.job;
  job.problem = &problem;
  job.reading = routines.reading;
  job.output_only = kOutputOnly.features.includes(features);
  job.no_row_scorers = kNoRowScorers.features.includes(features);
  job.v_inside_k = core::has_v_inside_k(problem);
  job.is_cached = is_cached(problem, batch.longest, plan.workers);
  const Longest longest = batch.longest;
  job.is_tiny =
      phase == Phase::decode && is_tiny(problem, longest) && kTiny.features.includes(features);
  if (job.is_tiny) {
    plan_tiny(problem, std::move(batch), plan);
  } else {
    plan_main_loops(problem, routines, phase, std::move(batch), plan);
  }
  plan.workers = static_cast<int>(std::clamp<int64_t>(plan.tasks(), 1, plan.workers));
  plan.tasks_per_turn = tasks_per_turn(plan, longest);
  return plan;
}

}  // namespace rapt::cpu
