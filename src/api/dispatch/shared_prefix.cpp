#include "api/dispatch/shared_prefix.hpp"

#include <algorithm>
#include <cstddef>

#include "api/dispatch/kernel_table.hpp"
#include "api/validate/sizes.hpp"
#include "cpu/ops/steps.hpp"
#include "cuda/ops/prefix_plan.hpp"
#include "cuda/ops/steps.hpp"

namespace rapt::api {
namespace {

using core::Element;
using core::Problem;
using core::Support;
using core::View;

// Of the two parts together, which the workspace holds.
constexpr int64_t kMostPartBytes = int64_t{128} << 20;

// What sharing costs on a device, in the elements of k and v that a pass reads in the same time.
struct Costs {
  int32_t pass_rows;
  int64_t steps;        // of taking the four steps at all
  int64_t prefix_work;  // the share of that which an empty prefix is spared
};

Costs costs_on(const core::Device& device, const Problem& problem) {
  if (device.kind == core::DeviceKind::cpu) return {16, 1 << 20, 0};
  return {problem.v_dim > 256 ? 64 : 128, 256 << 20, 96 << 20};
}

Element part_element(const Problem& problem) {
  return problem.q.element == Element::f64 ? Element::f64 : Element::f32;
}

int64_t rows_of(const Problem& problem) { return problem.query_capacity() * problem.q_heads; }

int64_t part_bytes(const Problem& problem) {
  return 2 * rows_of(problem) * problem.v_dim * core::bytes_of(part_element(problem));
}

core::PrefixPayoff payoff_of(const Problem& problem, int32_t pass_rows, int64_t cost) {
  const int64_t key_elements = int64_t{problem.kv_heads} * (problem.qk_dim + problem.v_dim);
  return {pass_rows, cost / key_elements + 1};
}

// The longest prefix that all of a sequence's queries may see.
int32_t most_keys_of(const Problem& problem, const SharedPrefix& prefix) {
  const int64_t window = problem.left + problem.right + 1;
  const int64_t promised = prefix.on_device ? core::kMaxTokens : prefix.keys;
  return static_cast<int32_t>(std::min({promised, problem.keys.capacity, window}));
}

// The batch's queries make one packed sequence if the sequences follow on along the tokens. Failing
// that, a sequence's queries can count as more heads.
enum class Joining : uint8_t { packed, along_tokens, queries_as_heads, impossible };

template <class Operands, class Visit>
void for_each_query_view(Operands& problem, const Visit& visit) {
  for (auto* operand : {&problem.q, &problem.qv}) {
    visit(*operand);
    if (operand->scaling != core::Scaling::per_head) visit(operand->scales);
  }
}

Joining joining_of(const Problem& problem) {
  if (problem.queries.storage == core::Storage::packed) return Joining::packed;
  const int64_t queries = problem.queries.capacity;
  bool along_tokens = true;
  bool as_heads = true;
  for_each_query_view(problem, [&](const View& view) {
    along_tokens &= problem.batch == 1 || view.outer_stride == queries * view.token_stride;
    as_heads &= problem.q_heads == 1 || view.head_stride == queries * view.token_stride;
  });
  if (queries == 1 || along_tokens) return Joining::along_tokens;
  // Kernels find a scale for several heads only if it is that of a KV head.
  for (const core::Operand* operand : {&problem.q, &problem.qv})
    as_heads &= operand->scaling != core::Scaling::per_head || operand->scales.head_stride == 0 ||
                operand->heads_per_scale == problem.group();
  return as_heads ? Joining::queries_as_heads : Joining::impossible;
}

void join_queries(View& view, Joining joining, int64_t queries) {
  if (joining == Joining::queries_as_heads) view.head_stride = view.token_stride;
  if (joining == Joining::queries_as_heads || (joining == Joining::along_tokens && queries == 1))
    view.token_stride = view.outer_stride;
  view.outer_stride = 0;
}

// The two problems and the steps round them, whose memory is the front of the workspace.
class Steps {
 public:
  // Without a workspace they are good for choosing kernels and for counting bytes.
  Steps(const AttentionCall& call, const core::Device& device, bool is_forced, void* workspace)
      : shared(call.problem()),
        own(call.problem()),
        whole_(call.problem()),
        joining_(joining_of(whole_)),
        workspace_(workspace != nullptr ? reinterpret_cast<uintptr_t>(workspace)
                                        : core::kWorkspaceAlignment) {
    const Costs costs = costs_on(device, whole_);
    plan.problem = whole_;
    plan.promised = call.shared_prefix().on_device;
    plan.most_keys = most_keys_of(whole_, call.shared_prefix());
    plan.queries_as_heads = joining_ == Joining::queries_as_heads;
    if (!is_forced) plan.payoff = payoff_of(whole_, costs.pass_rows, costs.prefix_work);
    plan.lengths = take<core::SharedLengths>(1);
    plan.pages = take<int32_t>(core::ceil_div(plan.most_keys, whole_.pages.page_size));
    plan.kv_starts = take<int32_t>(whole_.batch);
    plan.parts_of_query = take<core::PrefixParts>(whole_.query_capacity());
    state_merge();
    state_part(own, merge.own);
    own.kv_starts = {plan.kv_starts, 1, false};
    state_part(shared, merge.shared);
    state_one_sequence();
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

  core::PrefixPlan plan;
  Problem shared, own;
  core::PrefixMerge merge;

 private:
  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = workspace_ + bytes_;
    bytes_ += core::round_up<size_t>(count * sizeof(T), core::kWorkspaceAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  // Compact rows, in the order that lets them be joined as the queries are.
  View take_rows(int64_t dim) {
    const Element element = part_element(whole_);
    const int64_t heads = whole_.q_heads;
    const int64_t queries = whole_.queries.capacity;
    return {take<char>(rows_of(whole_) * dim * core::bytes_of(element)),
            joining_ == Joining::packed ? 0 : queries * heads * dim,
            plan.queries_as_heads ? queries * dim : dim,
            plan.queries_as_heads ? dim : heads * dim,
            1,
            element};
  }

  void state_merge() {
    merge.whole = {.outer = joining_ == Joining::packed ? 1 : whole_.batch,
                   .heads = whole_.q_heads,
                   .tokens = whole_.queries.capacity,
                   .dim = whole_.v_dim,
                   .result = {whole_.out, whole_.lse}};
    merge.own = {take_rows(whole_.v_dim), take_rows(1)};
    merge.shared = {take_rows(whole_.v_dim), take_rows(1)};
    merge.parts_of_query = plan.parts_of_query;
    merge.sinks = whole_.sinks;
    merge.fills_out = whole_.fills_out;
    merge.fills_lse = whole_.fills_lse;
  }

  static void state_part(Problem& part, const core::Partial& result) {
    part.out = result.out;
    part.lse = result.lse;
    part.sinks = {};
    part.fills_out = part.fills_lse = false;
  }

  void state_one_sequence() {
    const auto join = [&](View& view) { join_queries(view, joining_, whole_.queries.capacity); };
    for_each_query_view(shared, join);
    join(shared.out);
    join(shared.lse);
    int64_t queries = whole_.query_capacity();
    if (plan.queries_as_heads) {
      queries = whole_.batch;
      shared.q_heads *= static_cast<int32_t>(whole_.queries.capacity);
      for (core::Operand* operand : {&shared.q, &shared.qv}) {
        if (operand->scaling == core::Scaling::per_head) operand->heads_per_scale = shared.group();
      }
    }
    const auto* lengths = reinterpret_cast<const int32_t*>(plan.lengths);
    shared.batch = 1;
    shared.queries = {core::Storage::packed, queries, {}, {lengths, 1, false}};
    shared.keys.capacity = std::min(core::round_up<int64_t>(plan.most_keys, whole_.pages.page_size),
                                    whole_.keys.capacity);
    shared.keys.lens = {lengths + offsetof(core::SharedLengths, keys) / sizeof(int32_t), 0, false};
    shared.pages.entries = {plan.pages, 1, false};
    shared.pages.sequence_stride = 0;
    shared.kv_starts = shared.q_offsets = {};
    shared.left = shared.right = core::kOpenWindow;
    shared.bottom_right = true;
  }

  const Problem& whole_;
  Joining joining_;
  uintptr_t workspace_;
  size_t bytes_ = 0;
};

// These hold for each sequence or query alike, so that the queries can count as one sequence.
constexpr core::Features kSharable =
    core::kAnyInputTypes | core::kRaggedBatches | core::kBands |
    core::Features{core::Feature::fp8_blocks, core::Feature::odd_scale, core::Feature::softcap,
                   core::Feature::qv,         core::Feature::sinks,     core::Feature::lse,
                   core::Feature::num_splits};

Support can_share(const Problem& problem) {
  if (const Support declared{kSharable.refusal_of(core::features_of(problem))}; !declared)
    return declared;
  if (!has_rows(problem) || problem.v_dim == 0 || problem.keys.capacity == 0)
    return Support::cannot("the call has no queries or no values");
  if (part_bytes(problem) > kMostPartBytes)
    return Support::cannot("the two partial results would take over 128 MiB");
  for (const core::Operand* operand : {&problem.q, &problem.k, &problem.v, &problem.qv}) {
    if (operand->scaling == core::Scaling::per_head && operand->scales.outer_stride != 0)
      return Support::cannot("it does not serve FP8 scales for each sequence");
  }
  if (joining_of(problem) == Joining::impossible)
    return Support::cannot("the strides of q do not let its sequences be joined");
  return {};
}

// From the shapes alone, for the best that the lengths could be.
Support may_pay(const Problem& problem, const SharedPrefix& prefix, const core::Device& device) {
  const Costs costs = costs_on(device, problem);
  // A part is written and read, where a pass reads two bytes for an element.
  const core::PrefixPayoff payoff =
      payoff_of(problem, costs.pass_rows, costs.steps + part_bytes(problem));
  const int64_t sequences = std::min<int64_t>(problem.batch, problem.query_capacity());
  const int64_t rows =
      problem.group() *
      (problem.queries.storage == core::Storage::packed ? 1 : problem.queries.capacity);
  const int64_t saved = sequences * payoff.passes(rows) - payoff.passes(sequences * rows);
  if (saved * most_keys_of(problem, prefix) < payoff.least_saved)
    return Support::cannot("it would save too little reading to pay for its steps");
  // The merge runs even if the tensor holds 0, so it must be small beside the attention.
  if (prefix.on_device && problem.query_capacity() * problem.group() > sequences * costs.pass_rows)
    return Support::cannot(
        "with so many queries for each sequence it needs a number, not a tensor");
  return {};
}

void plan_on_host(const core::PrefixPlan& plan) {
  const core::Range batch{0, plan.problem.batch};
  const int32_t promise = plan.promised_keys();
  const core::Sharers all = plan.if_worthwhile(plan.sharers_in(batch, {}, promise));
  plan.write_shared(all, {});
  plan.write_sequences(batch, {}, all, promise, {}, [](bool found) { return found; });
}

}  // namespace

Support shares_prefix(const AttentionCall& call, const core::Device& device, const char* forced) {
  if (const Support support = can_share(call.problem()); !support) return support;
  if (forced == nullptr) return may_pay(call.problem(), call.shared_prefix(), device);
  const core::Kernel& kernel = kernel_named(forced);
  if (kernel.device != device.kind) return Support::cannot("the kernel is for another device");
  const Steps steps(call, device, true, nullptr);
  if (const Support support = kernel.supports(steps.shared, device); !support) return support;
  return kernel.supports(steps.own, device);
}

SharedPrefixCall::SharedPrefixCall(const AttentionCall& call, const Execution& execution,
                                   const char* forced, std::string* declined)
    : call_(call), is_forced_(forced != nullptr) {
  const core::Device& device = execution.launch().device;
  Steps steps(call, device, is_forced_, nullptr);
  // CPU kernels are chosen by the lengths' values, and the plan has written none yet.
  if (execution.on_cpu()) steps.own.kv_starts = call.problem().kv_starts;
  own_kernel_ = &execution.choose_kernel(steps.own, call.lengths_have_memory(), forced, declined);
  prefix_kernel_ = &execution.choose_kernel(steps.shared, /*lengths_have_memory=*/false, forced);
  workspace_bytes_ = steps.bytes() + std::max(prefix_kernel_->workspace_bytes(steps.shared, device),
                                              own_kernel_->workspace_bytes(steps.own, device));
}

void SharedPrefixCall::run(const core::Launch& launch) const {
  const Steps steps(call_, launch.device, is_forced_, launch.workspace);
  const bool on_cpu = launch.device.kind == core::DeviceKind::cpu;
  core::Launch attention = launch;
  attention.workspace = static_cast<char*>(launch.workspace) + steps.bytes();
  on_cpu ? plan_on_host(steps.plan) : cuda::plan_prefix(steps.plan, launch);
  prefix_kernel_->launch(steps.shared, attention);
  own_kernel_->launch(steps.own, attention);
  (on_cpu ? cpu::run_items : cuda::run_items)(steps.merge, launch);
}

}  // namespace rapt::api
