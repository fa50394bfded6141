#include "cuda/sm80/float32/choice.hpp"

#include <cmath>

#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda::float32 {
namespace {

using core::ceil_div;
using core::greater;
using core::lesser;

// In steps of one key tile.
constexpr float kStartSteps = 1.5F;
constexpr float kCombineSteps = 1.2F;

constexpr int64_t kMostDecodeRows = 8;  // for each KV head
constexpr int64_t kMostKeysOfLoneWarp = 64;
constexpr int64_t kMostKeysOfShortPrompt = 256;

template <class Condition>
bool holds_for_all_inputs(const core::Problem& problem, Condition holds) {
  return holds(problem.q) && holds(problem.k) && holds(problem.v) &&
         (!problem.has_qv() || holds(problem.qv));
}

bool direct_loop_serves(const core::Problem& problem) {
  const core::Element mask = problem.mask ? problem.mask.element : core::Element::boolean;
  return in_vectors(problem) && !problem.has_qv() && !problem.lists &&
         lesser(problem.qk_dim, problem.v_dim) > 0 &&
         greater(problem.qk_dim, problem.v_dim) <= direct_variants().back().columns &&
         (mask == core::Element::boolean || mask == core::Element::f32);
}

// The lengths that a choice goes by. Under batch_invariant they are made up.
struct Lengths {
  int64_t batch = 64;
  int64_t queries = 64;
  int64_t keys = 1024;  // that a query sees
  bool are_decodes = false;

  explicit Lengths(const core::Problem& problem) {
    if (problem.batch_invariant) return;
    batch = problem.batch;
    queries = mean_length(problem, problem.queries);
    // A short packed call ends with its longest sequence.
    keys = lesser(2 * mean_length(problem, problem.keys), problem.keys.capacity);
    keys = lesser(keys, problem.left + problem.right + lesser<int64_t>(queries, 64));
    if (problem.lists) keys = core::listed_keys(problem.lists);
    // A packed batch of a few queries in the mean may hold a long chunk.
    are_decodes = queries * problem.group() <= kMostDecodeRows && keys > kMostKeysOfLoneWarp &&
                  (problem.queries.storage != core::Storage::packed || queries <= 2);
  }
};

// A work tile of short prompts in the direct main loop, which its instructions bound, and not the
// memory.
float cost_of_prompt(const Variant& variant, int64_t steps) {
  const float step = variant.rows > 4 ? 0.7F : 0.46F;
  return (1 + static_cast<float>(steps) * step) * (variant.columns > kWidestSlice ? 1.4F : 1);
}

Choice forecast(const Variant& variant, const core::Tiling& tiling, int slices,
                const Lengths& lengths, const core::Device& device) {
  Choice choice{&variant, tiling, slices};
  choice.workers =
      resident_ctas(device, variant.shared_bytes(slices), variant.resident_warps / choice.warps());
  choice.tiles =
      lengths.batch * tiling.head_groups * ceil_div<int64_t>(lengths.queries, tiling.tokens);
  const int64_t steps = greater<int64_t>(ceil_div<int64_t>(lengths.keys, variant.keys), 1);
  const auto cost_of = [&](int64_t some) {
    return kStartSteps + static_cast<float>(some) * variant.step_cost;
  };
  // A last wave that is not full runs faster, but not in proportion.
  const float full =
      greater(static_cast<float>(choice.tiles) / static_cast<float>(choice.workers), 1.F);
  const float waves = (full + std::ceil(full)) / 2;
  if (variant.is_direct && !lengths.are_decodes) {
    choice.cost = choice.unsplit_cost = waves * cost_of_prompt(variant, steps);
    choice.splits = 1;
    return choice;
  }
  choice.cost = choice.unsplit_cost = waves * cost_of(steps);
  if (2 * choice.tiles > choice.workers) return choice;
  const int64_t most_splits = choice.workers / greater<int64_t>(choice.tiles, 1);
  const int64_t each = ceil_div(steps, lesser<int64_t>(most_splits, core::kMaxSplits));
  const float split_cost = cost_of(each) + kCombineSteps;
  choice.splits = split_cost < choice.cost ? static_cast<int>(ceil_div(steps, each)) : 1;
  choice.cost = lesser(choice.cost, split_cost);
  return choice;
}

}  // namespace

bool widens(const core::Problem& problem) {
  return !holds_for_all_inputs(
      problem, [](const core::View& input) { return input.element == core::Element::f32; });
}

bool in_vectors(const core::Problem& problem) {
  return !widens(problem) && problem.qk_dim % 4 == 0 && problem.v_dim % 4 == 0 &&
         holds_for_all_inputs(problem,
                              [](const core::View& input) { return has_aligned_rows(input, 16); });
}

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

Choice choose(Variants variants, const core::Problem& problem, const core::Device& device) {
  const Lengths lengths(problem);
  Choice best;
  for (const Variant& variant : variants) {
    const int slices = Slices(problem, variant.columns).all;
    if (slices > variant.most_slices || (problem.lists && !variant.serves_lists)) continue;
    if (variant.is_direct && lengths.are_decodes && variant.warps == 1) continue;
    if (best.variant != nullptr && variant.columns != best.variant->columns) break;
    // The first tiling wastes few rows of a long sequence, and the second reads the keys least.
    const int heads = core::most_heads_in(problem, variant.rows);
    for (const core::Tiling& tiling :
         {core::make_tiling(problem, variant.rows, variant.keys),
          core::tiling_of(problem, heads, variant.rows / heads, variant.keys)}) {
      const Choice choice = forecast(variant, tiling, slices, lengths, device);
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

bool suits_direct_loop(const core::Problem& problem, const core::Device& device) {
  if (problem.batch_invariant || !direct_loop_serves(problem)) return false;
  const Lengths lengths(problem);
  if (lengths.are_decodes) return true;
  if (lengths.keys > kMostKeysOfShortPrompt) return false;
  // So short a call on the tensor cores also waits for its code, of which wide slices have most.
  const Choice other = choose(warp_variants(), problem, device);
  const float cold = other.variant->columns == kWidestSlice ? 1.9F : 1.15F;
  return choose(direct_variants(), problem, device).cost < cold * other.cost;
}

}  // namespace rapt::cuda::float32
