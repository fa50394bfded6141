#include "api/dispatch/shared_prefix.hpp"

#include <algorithm>
#include <cstddef>

#include "api/dispatch/kernel_call.hpp"
#include "api/dispatch/kernel_table.hpp"
#include "api/validate/sizes.hpp"
#include "core/schedule/tiling.hpp"
#include "cpu/ops/steps.hpp"
#include "cuda/ops/prefix_plan.hpp"
#include "cuda/ops/steps.hpp"

namespace rapt::api {
namespace {

using core::Element;
using core::Problem;
using core::SharedLengths;
using core::Support;
using core::View;

// Of the prefix's results and the copy of the page table, which the workspace holds.
constexpr int64_t kMostCopiedBytes = int64_t{128} << 20;

// What sharing costs on a device, in the elements of k and v that a pass reads in the same time.
struct Costs {
  int32_t pass_row_bits;
  int64_t steps;        // of taking the four steps at all
  int64_t prefix_work;  // the share of that which an empty prefix is spared
};

Costs costs_on(const core::Device& device, const Problem& problem) {
  if (device.kind == core::DeviceKind::cpu) return {4, 1 << 20, 0};
  // The latent kernel has fewer rows, a planning launch and a combine.
  if (problem.v_dim > 256) return {6, 384 << 20, 288 << 20};
  return {7, 128 << 20, 104 << 20};
}

Element part_element(const Problem& problem) {
  return problem.q.element == Element::f64 ? Element::f64 : Element::f32;
}

int64_t rows_of(const Problem& problem) { return problem.query_capacity() * problem.q_heads; }

int64_t part_bytes(const Problem& problem) {
  return rows_of(problem) * problem.v_dim * core::bytes_of(part_element(problem));
}

int64_t table_width(const Problem& problem) {
  return core::ceil_div<int64_t>(problem.keys.capacity, problem.pages.page_size);
}

core::PrefixPayoff payoff_of(const Problem& problem, int32_t pass_row_bits, int64_t cost) {
  const int64_t key_elements = int64_t{problem.kv_heads} * (problem.qk_dim + problem.v_dim);
  return {pass_row_bits, cost / key_elements + 1};
}

// The longest prefix that all of a sequence's queries may see.
int32_t most_keys_of(const Problem& problem, const SharedPrefix& prefix) {
  const int64_t window = problem.left + problem.right + 1;
  const int64_t promised = prefix.on_device ? core::kMaxTokens : prefix.keys;
  return static_cast<int32_t>(std::min({promised, problem.keys.capacity, window}));
}

// The most passes over a key that sharing saves, whatever the lengths are.
int64_t most_saved(const Problem& problem, const core::PrefixPayoff& payoff) {
  const int64_t sequences = std::min<int64_t>(problem.batch, problem.query_capacity());
  const int64_t rows =
      problem.group() *
      (problem.queries.storage == core::Storage::packed ? 1 : problem.queries.capacity);
  return sequences * payoff.passes(rows) - payoff.passes(sequences * rows);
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
  Steps(const AttentionCall& call, const core::Device& device, Sharing sharing, void* workspace)
      : shared(call.problem()),
        own(call.problem()),
        whole_(call.problem()),
        joining_(joining_of(whole_)),
        workspace_(workspace != nullptr ? reinterpret_cast<uintptr_t>(workspace)
                                        : core::kWorkspaceAlignment) {
    state_plan(call.shared_prefix(), costs_on(device, whole_), sharing.is_forced);
    state_own();
    state_one_sequence();
    if (sharing.splits_prefix) state_splits(device);
    state_results();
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
  View take_rows(int64_t dim, int64_t copies = 1) {
    const Element element = part_element(whole_);
    const int64_t heads = whole_.q_heads;
    const int64_t queries = whole_.queries.capacity;
    return {take<char>(copies * rows_of(whole_) * dim * core::bytes_of(element)),
            joining_ == Joining::packed ? 0 : queries * heads * dim,
            plan.queries_as_heads ? queries * dim : dim,
            plan.queries_as_heads ? dim : heads * dim,
            1,
            element};
  }

  [[nodiscard]] core::Integers shared_lengths(size_t offset) const {
    return {reinterpret_cast<const char*>(plan.lengths) + offset, 1, false};
  }

  void state_plan(const SharedPrefix& prefix, const Costs& costs, bool is_forced) {
    plan.problem = whole_;
    plan.promised = prefix.on_device;
    plan.most_keys = most_keys_of(whole_, prefix);
    plan.queries_as_heads = joining_ == Joining::queries_as_heads;
    plan.lengths = take<core::SharedLengths>(1);
    plan.pages = take<int32_t>(plan.most_keys / whole_.pages.page_size);
    plan.shares = take<bool>(whole_.query_capacity());
    if (is_forced) return;
    plan.payoff = payoff_of(whole_, costs.pass_row_bits, costs.prefix_work);
    plan.fewest_keys = static_cast<int32_t>(
        plan.payoff.least_saved / std::max<int64_t>(most_saved(whole_, plan.payoff), 1) + 1);
  }

  void state_own() {
    if (core::is_quantized(whole_.out))
      own = with_float32_out(whole_, take<char>(static_cast<int64_t>(float32_out_bytes(whole_))));
    if (own.lse.data == nullptr) own.lse = take_rows(1);
    plan.table_width = static_cast<int32_t>(table_width(whole_));
    plan.own_lengths = take<int32_t>(whole_.batch);
    plan.own_pages = take<int32_t>(int64_t{whole_.batch} * plan.table_width);
    own.keys.lens = {plan.own_lengths, 1, false};
    own.pages.entries = {plan.own_pages, 1, false};
    own.pages.sequence_stride = plan.table_width;
    if (whole_.bottom_right) return;
    plan.own_offsets = take<int64_t>(whole_.batch);
    own.q_offsets = {plan.own_offsets, 1, true};
    own.least_q_offset = INT64_MIN;  // the plan has checked the caller's
    own.most_q_offset = INT64_MAX;
  }

  void state_one_sequence() {
    for_each_query_view(shared,
                        [&](View& view) { join_queries(view, joining_, whole_.queries.capacity); });
    int64_t queries = whole_.query_capacity();
    if (plan.queries_as_heads) {
      queries = whole_.batch;
      shared.q_heads *= static_cast<int32_t>(whole_.queries.capacity);
      for (core::Operand* operand : {&shared.q, &shared.qv}) {
        if (operand->scaling == core::Scaling::per_head) operand->heads_per_scale = shared.group();
      }
    }
    shared.batch = 1;
    shared.queries = {
        core::Storage::packed, queries, {}, shared_lengths(offsetof(SharedLengths, first_query))};
    shared.keys.capacity = plan.most_keys - plan.most_keys % whole_.pages.page_size;
    shared.keys.lens = shared_lengths(offsetof(SharedLengths, end_keys));
    shared.pages.entries = {plan.pages, 1, false};
    shared.pages.sequence_stride = 0;
    shared.kv_starts = shared.q_offsets = {};
    shared.left = shared.right = core::kOpenWindow;
    shared.bottom_right = true;
    shared.sinks = {};
    shared.fills_out = shared.fills_lse = false;
  }

  // Each split becomes a dense sequence with all the queries. The merge then serves as the combine,
  // and the kernel ends at once where no sequence has a query.
  void state_splits(const core::Device& device) {
    constexpr int32_t kRowsInTile = 128;
    core::PrefixSplitting& splitting = plan.splitting;
    const core::Tiling tiling =
        core::make_tiling(shared, kRowsInTile, core::PrefixSplitting::kKeysInTile);
    splitting.tile_queries = tiling.tokens;
    splitting.query_tiles_in_wave = device.multiprocessors / tiling.head_groups;
    splitting.most = static_cast<int32_t>(
        std::clamp<int64_t>(kMostCopiedBytes / 2 / part_bytes(whole_), 1, core::kMostPrefixSplits));
    splitting.most = splitting.splits_for(static_cast<int32_t>(
        joining_ == Joining::packed ? std::min<int64_t>(whole_.batch, shared.queries.capacity)
                                    : shared.queries.capacity));
    shared.batch = splitting.most;
    shared.queries = {core::Storage::dense,
                      shared.queries.capacity,
                      shared_lengths(offsetof(SharedLengths, queries)),
                      {}};
    shared.kv_starts = shared_lengths(offsetof(SharedLengths, first_keys));
    shared.num_splits = 1;
    shared.served.least = 1;
  }

  void state_results() {
    merge.whole = {.outer = joining_ == Joining::packed ? 1 : whole_.batch,
                   .heads = whole_.q_heads,
                   .tokens = whole_.queries.capacity,
                   .dim = whole_.v_dim,
                   .result = {own.out, own.lse}};
    merge.shared = {take_rows(whole_.v_dim, shared.batch), take_rows(1, shared.batch)};
    merge.lengths = plan.lengths;
    merge.shares = plan.shares;
    const auto joined = [&](View view, int64_t dim) {
      join_queries(view, joining_, whole_.queries.capacity);
      if (shared.batch > 1) view.outer_stride = rows_of(whole_) * dim;
      return view;
    };
    shared.out = {joined(merge.shared.out, whole_.v_dim), {}};
    shared.lse = joined(merge.shared.lse, 1);
  }

  const Problem& whole_;
  Joining joining_;
  uintptr_t workspace_;
  size_t bytes_ = 0;
};

// These hold for each sequence or query alike, so that the queries can count as one sequence.
constexpr core::Features kSharable =
    core::kAnyInputTypes | core::kRaggedBatches | core::kBands |
    core::Features{core::Feature::fp8_blocks, core::Feature::odd_scale,    core::Feature::softcap,
                   core::Feature::qv,         core::Feature::sinks,        core::Feature::lse,
                   core::Feature::num_splits, core::Feature::quantized_out};

Support can_share(const Problem& problem) {
  if (const Support declared{kSharable.refusal_of(core::features_of(problem))}; !declared)
    return declared;
  if (!has_rows(problem) || problem.v_dim == 0 || problem.keys.capacity == 0)
    return Support::cannot("the call has no queries or no values");
  // `out` holds the result over a row's other keys, which may be far larger than the whole.
  if (problem.out.element == Element::f16 && problem.v.element != Element::f16)
    return Support::cannot("a float16 out might not hold v's values");
  if (problem.out.element != Element::f64 && problem.v.element == Element::f64)
    return Support::cannot("an out narrower than float64 might not hold v's values");
  const int64_t room =
      kMostCopiedBytes - part_bytes(problem) * (core::is_quantized(problem.out) ? 2 : 1);
  if (room / int64_t{sizeof(int32_t)} < problem.batch * table_width(problem))
    return Support::cannot("the prefix's results and the page table would take over 128 MiB");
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
      payoff_of(problem, costs.pass_row_bits, costs.steps + part_bytes(problem));
  if (most_saved(problem, payoff) * most_keys_of(problem, prefix) < payoff.least_saved)
    return Support::cannot("it would save too little reading to pay for its steps");
  return {};
}

// The kernel that takes the prefix's splits as sequences, or null.
const core::Kernel* kernel_for_splits(const AttentionCall& call, const core::Device& device,
                                      const char* forced) {
  if (device.kind != core::DeviceKind::cuda || call.problem().num_splits > 0) return nullptr;
  const core::Kernel& kernel = kernel_named("sm90_prefill");
  if (forced != nullptr && &kernel_named(forced) != &kernel) return nullptr;
  const Steps steps(call, device, {.splits_prefix = true}, nullptr);
  return kernel.runs_on(device) && kernel.supports(steps.shared, device) ? &kernel : nullptr;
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
  if (most_keys_of(call.problem(), call.shared_prefix()) < call.problem().pages.page_size)
    return Support::cannot("it would save too little reading, with no whole page to share");
  if (forced == nullptr) return may_pay(call.problem(), call.shared_prefix(), device);
  const core::Kernel& kernel = kernel_named(forced);
  if (kernel.device != device.kind) return Support::cannot("the kernel is for another device");
  const Steps steps(call, device, {.is_forced = true}, nullptr);
  if (const Support support = kernel.supports(steps.shared, device); !support) return support;
  return kernel.supports(steps.own, device);
}

SharedPrefixCall::SharedPrefixCall(const AttentionCall& call, const Execution& execution,
                                   const char* forced, std::string* declined)
    : call_(call) {
  const core::Device& device = execution.launch().device;
  prefix_kernel_ = kernel_for_splits(call, device, forced);
  sharing_ = {.is_forced = forced != nullptr, .splits_prefix = prefix_kernel_ != nullptr};
  Steps steps(call, device, sharing_, nullptr);
  // CPU kernels are chosen by the lengths' values, and the plan has written none yet.
  if (execution.on_cpu()) {
    steps.own.keys.lens = call.problem().keys.lens;
    steps.own.q_offsets = call.problem().q_offsets;
  }
  own_kernel_ = &execution.choose_kernel(steps.own, call.lengths_have_memory(), forced, declined);
  if (prefix_kernel_ == nullptr)
    prefix_kernel_ = &execution.choose_kernel(steps.shared, /*lengths_have_memory=*/false, forced);
  own_bytes_ =
      core::round_up(own_kernel_->workspace_bytes(steps.own, device), core::kWorkspaceAlignment);
  workspace_bytes_ =
      steps.bytes() + own_bytes_ + prefix_kernel_->workspace_bytes(steps.shared, device);
}

void SharedPrefixCall::run(const core::Launch& launch) const {
  const Steps steps(call_, launch.device, sharing_, launch.workspace);
  const bool on_cpu = launch.device.kind == core::DeviceKind::cpu;
  core::Launch own = launch;
  own.workspace = static_cast<char*>(launch.workspace) + steps.bytes();
  // The prefix's kernel may plan while the other still runs.
  core::Launch shared = launch;
  shared.workspace = static_cast<char*>(own.workspace) + own_bytes_;
  on_cpu ? plan_on_host(steps.plan) : cuda::plan_prefix(steps.plan, launch);
  // A decode that starts under a prefill gets too small an L1, so it goes first.
  own_kernel_->launch(steps.own, own);
  prefix_kernel_->launch(steps.shared, shared);
  (on_cpu ? cpu::run_items : cuda::run_items)(steps.merge, launch);
  if (core::is_quantized(call_.problem().out))
    quantize_results({call_.problem(), steps.own.out}, launch);
}

}  // namespace rapt::api
