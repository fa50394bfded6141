// Which calls are repacked, into what, and the order of their launches.
#include "cuda/repack/repack.hpp"

#include <algorithm>

#include "cuda/repack/costs.hpp"
#include "cuda/repack/mask.hpp"
#include "cuda/runtime/quantized_out.hpp"
#include "cuda/sm80/decode/queries.hpp"

namespace rapt::cuda {

extern const core::Implementation cuda_general_kernel;

namespace repack {
namespace {

using core::Feature;

// Up to these, a sequence is a decode.
constexpr int32_t kMostDecodeQueries = 16;
constexpr int32_t kMostDecodeRows = 64;

int32_t fewest_prefill_queries(const core::Problem& problem) {
  if (may_skip_keys(problem)) return kMostDecodeQueries + 1;
  return core::lesser(kMostDecodeQueries, kMostDecodeRows / problem.group()) + 1;
}

// Under batch_invariant no length may choose a format.
bool is_decode(const core::Problem& problem) {
  return !problem.batch_invariant && problem.queries.capacity < fewest_prefill_queries(problem);
}

const core::Implementation& or_general(const core::Kernel* kernel) {
  return kernel != nullptr ? *kernel : cuda_general_kernel;
}

// The kernels that take float32 read any other type one element at a time.
bool reads_elements(const core::Implementation& kernel, const core::Problem& problem) {
  const bool all_float32 = !core::has_quantized_input(problem) &&
                           !core::features_of(problem).has(Feature::mixed_floats) &&
                           problem.q.element == core::Element::f32;
  return kernel.features.has(Feature::float32) && !all_float32;
}

bool stays_in_fp8(const core::Problem& problem) {
  return suits_fp8_matmuls(problem) && gains_by_fp8_matmuls(problem);
}

bool has_slower_matmuls(const core::Problem& problem, const Formats& formats) {
  const core::Element element = formats.k().element;
  return element != problem.k.element && (element == core::Element::f32 || stays_in_fp8(problem));
}

// Calls accepts(goal, derived problem) for each conversion, the best first, and returns the
// first goal for which that is true.
template <class Accepts>
std::optional<Goal> find_goal(const core::Problem& problem, const core::Device& device,
                              bool is_urgent, const Accepts& accepts) {
  const bool gathers = !is_urgent && waste_of_pages(problem, device) > 0;
  const auto least = formats_for(problem, device, Conversion::least, gathers);
  const bool least_is_best =
      stays_in_fp8(problem) || is_decode(problem) || (is_urgent && least && !least->copies_keys());
  std::array options{formats_for(problem, device, Conversion::requantized, gathers),
                     formats_for(problem, device, Conversion::to_16_bits, gathers), least,
                     formats_for(problem, device, Conversion::to_32_bits, gathers)};
  if (least_is_best) std::swap(options[1], options[2]);
  for (const std::optional<Formats>& formats : options) {
    // What rounds is left in place, which must then be bearable.
    if (!formats || (formats->may_round() && (is_urgent || problem.batch_invariant))) continue;
    Goal goal{*formats, {}, is_urgent};
    goal.any_gains = is_urgent && (problem.batch_invariant || !may_skip_keys(problem));
    // Packed 8-bit prompts are all copied, which takes fewer launches than telling them apart.
    goal.any_gains |= !is_urgent && core::has_quantized_input(problem) &&
                      problem.keys.storage == core::Storage::packed;
    if (formats->requantizes && !gains_by_fp8_matmuls(problem)) continue;
    if (is_urgent && !problem.batch_invariant)
      goal.threshold.queries = fewest_prefill_queries(problem);
    if (accepts(goal, Plan(problem, goal, nullptr).on_copies())) return goal;
  }
  return std::nullopt;
}

// Requantised copies are for a kernel that can also read the inputs in place, where it must.
bool takes_goal(const core::Kernel& kernel, const Goal& goal, const core::Problem& problem,
                const core::Device& device) {
  return !goal.formats.requantizes ||
         (kernel.takes_requantized &&
          kernel.supports(Plan(problem, goal, nullptr).on_originals(), device));
}

core::Problem serving(core::Problem problem, core::QueryCounts served) {
  problem.served = served;
  return problem;
}

// Kernels take packed keys to be spread over the batch. A cache's copy has room for only some of
// its sequences, which would make those look short, so a kernel is chosen as if it held them all.
core::Problem at_full_size(core::Problem derived, const core::Problem& problem) {
  constexpr int64_t kMostKeys = 1 << 30;
  if (derived.keys.storage != problem.keys.storage)
    derived.keys.capacity = core::lesser(problem.keys.capacity * problem.batch, kMostKeys);
  return derived;
}

// Gives a goal that is not urgent its threshold, if the call is likely to gain by it.
bool weigh(Goal& goal, const core::Problem& problem, const core::Device& device, Choose choose) {
  // In a step that is shared with decode, it is the chunks' kernel that counts.
  const auto for_chunks = [&](const core::Problem& each) {
    return choose(serving(each, {kMostDecodeQueries + 1, core::kMaxTokens}), device);
  };
  const bool on_best_kernel =
      for_chunks(problem) ==
      for_chunks(at_full_size(Plan(problem, goal, nullptr).on_copies(), problem));
  const float waste = waste_in_place(problem, device, goal.formats, on_best_kernel);
  if (waste == 0 || problem.batch_invariant) return false;
  Goal weighed = goal;
  weighed.threshold = threshold_for(problem, goal.formats, waste);
  if (!is_likely_to_gain(problem, device, weighed, waste)) return false;
  goal = weighed;
  return true;
}

// Copying all of these takes less than a launch of decode after the prefill.
bool has_few_keys(const core::Problem& problem) {
  constexpr double kFewBytes = 64 << 20;
  constexpr int32_t kLeastRowBytes = 64;
  const double rows = static_cast<double>(problem.keys.capacity) * problem.batch * problem.kv_heads;
  return rows * core::greater(2 * (problem.qk_dim + problem.v_dim), kLeastRowBytes) <= kFewBytes &&
         !may_skip_keys(problem);
}

// Decode reads some inputs in place that no prefill can. It then gets the batch's short sequences,
// as it would if they came alone, and only the rest are repacked.
struct Shares {
  core::Problem decodes, rest;
  const core::Kernel* decode = nullptr;

  Shares(const core::Problem& problem, const core::Device& device, Choose choose, bool is_urgent)
      : rest(problem) {
    const bool is_ragged = problem.queries.storage == core::Storage::packed || problem.queries.lens;
    const bool is_step = problem.batch > 1 && problem.keys.storage != core::Storage::packed;
    if (!is_urgent || !is_ragged) return;
    if (!problem.batch_invariant && (!is_step || has_few_keys(problem))) return;
    decodes = serving(problem, {0, decode_most_queries(problem)});
    const core::Kernel* kernel = choose(decodes, device);
    if (kernel == nullptr || reads_elements(*kernel, problem)) return;
    decode = kernel;
    rest.served.least = decodes.served.most + 1;
    rest.fills_out = rest.fills_lse = false;
  }
};

bool is_route_urgent(const Route& route) {
  return reads_elements(or_general(route.choose(route.problem, route.device)), route.problem);
}

// A call that would not gain has been asked for by name, and copies all that fits.
std::optional<Goal> goal_of(const Route& route, const core::Problem& rest,
                            core::Support* refusal = nullptr) {
  const auto accepts = [&](const Goal& goal, const core::Problem& derived) {
    if (reads_elements(route.kernel, derived) ||
        !takes_goal(route.kernel, goal, rest, route.device))
      return false;
    const core::Support support = route.kernel.supports(derived, route.device);
    if (refusal != nullptr && *refusal) *refusal = support;
    return bool{support};
  };
  auto goal = find_goal(rest, route.device, is_route_urgent(route), accepts);
  if (goal && !goal->is_urgent) weigh(*goal, rest, route.device, route.choose);
  if (goal) goal->copies_mask = gains_by_mask_copy(rest, route.device, route.kernel);
  return goal;
}

Shares shares_of(const Route& route) {
  return {route.problem, route.device, route.choose, is_route_urgent(route)};
}

// A route's plan, with the kernel for the sequences that the plan leaves in place.
struct Call {
  Call(const Route& route, void* workspace)
      : shares(shares_of(route)),
        plan(shares.rest, goal_of(route, shares.rest).value(), workspace),
        in_place(plan.leaves_some() ? &or_general(route.choose(plan.in_place(), route.device))
                                    : nullptr) {}

  Shares shares;
  Plan plan;
  const core::Implementation* in_place;
};

// For an 8-bit out, each launch must write it, and none a copy of it.
core::Support can_write_in_place(const Route& route) {
  if (!core::is_quantized(route.problem.out)) return {};
  const auto& [shares, plan, in_place] = Call(route, nullptr);
  const auto writes = [&](const core::Problem& part) {
    const core::Kernel* kernel = route.choose(part, route.device);
    return kernel != nullptr && kernel->supports(part, route.device);
  };
  if (!core::is_quantized(plan.on_copies().out) ||
      (in_place != nullptr && !writes(plan.in_place())) ||
      (shares.decode != nullptr && !writes(shares.decodes)))
    return core::Support::cannot("not all of its launches write an 8-bit out");
  return can_write_out(route.problem, route.device);
}

}  // namespace

const core::Kernel* faster_kernel(const core::Problem& problem, const core::Device& device,
                                  const core::Kernel& in_place, Choose choose) {
  const bool is_urgent = reads_elements(in_place, problem);
  if (problem.query_capacity() == 0) return nullptr;
  if (gains_by_mask_copy(problem, device, in_place) && reads_inputs_fast(problem, device))
    return &in_place;
  if (!is_urgent && !may_waste_time(problem, device)) return nullptr;
  const core::Kernel* best = nullptr;
  const Shares shares(problem, device, choose, is_urgent);
  auto goal = find_goal(shares.rest, device, is_urgent, [&](const Goal& each, const auto& derived) {
    // A tuned kernel in place is not worth leaving for slower matmuls.
    if (!is_urgent && has_slower_matmuls(problem, each.formats)) return false;
    if (std::ranges::none_of(each.formats, &Target::is_needed)) return false;
    best = choose(at_full_size(derived, problem), device);
    return best != nullptr && !reads_elements(*best, derived) &&
           takes_goal(*best, each, shares.rest, device);
  });
  if (!goal) return nullptr;
  if (is_urgent && !goal->any_gains && is_decode(problem) && goal->formats.copies_keys())
    return nullptr;
  return is_urgent || weigh(*goal, problem, device, choose) ? best : nullptr;
}

core::Support can_implement(const Route& route) {
  core::Support refusal;
  if (goal_of(route, shares_of(route).rest, &refusal)) return can_write_in_place(route);
  return refusal ? core::Support::cannot("no type that it reads holds the inputs exactly")
                 : refusal;
}

size_t workspace_bytes(const Route& route) {
  const auto& [shares, plan, in_place] = Call(route, nullptr);
  // The kernels follow each other, so they share theirs.
  size_t most = route.kernel.workspace_bytes(plan.on_copies(), route.device);
  if (plan.requantizes())
    most = std::max(most, route.kernel.workspace_bytes(plan.on_originals(), route.device));
  if (in_place != nullptr)
    most = std::max(most, in_place->workspace_bytes(plan.in_place(), route.device));
  if (shares.decode != nullptr)
    most = std::max(most, shares.decode->workspace_bytes(shares.decodes, route.device));
  return plan.bytes() + most;
}

void launch(const Route& route, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const auto& [shares, plan, in_place] = Call(route, launch.workspace);
  core::Launch of_kernels = launch;
  of_kernels.workspace = static_cast<char*>(launch.workspace) + plan.bytes();
  plan.copy_mask(launch);
  for (int64_t first = 0; first < route.problem.batch; first += plan.sequences_in_round()) {
    plan.select(static_cast<int32_t>(first), launch);
    for (int32_t head = 0; head < route.problem.kv_heads; head += plan.heads_in_round()) {
      plan.pack(head, launch);
      if (in_place != nullptr && first == 0) in_place->launch(plan.in_place(head), of_kernels);
      const core::Problem original = plan.on_originals(head);
      core::Launch on_copies = of_kernels;
      if (plan.requantizes()) on_copies.original = &original;
      route.kernel.launch(plan.on_copies(head), on_copies);
      plan.unpack(head, launch);
    }
  }
  // Last, since a launch in place writes zeros to the dense rows of sequences that it skips.
  if (shares.decode != nullptr) shares.decode->launch(shares.decodes, of_kernels);
}

}  // namespace repack
}  // namespace rapt::cuda
