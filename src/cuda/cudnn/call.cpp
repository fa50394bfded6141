#include "cuda/cudnn/call.hpp"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "cuda/cudnn/batching.hpp"
#include "cuda/cudnn/plans_built.hpp"
#include "cuda/cudnn/recent_cache.hpp"
#include "cuda/cudnn/tiled_scales.hpp"
#include "cuda/ops/quantize.hpp"
#include "cuda/sm80/decode/queries.hpp"

namespace rapt::cuda {
extern const core::Implementation sm80_decode_kernel;
extern const core::Implementation sm80_prefill_kernel;
}  // namespace rapt::cuda

namespace rapt::cuda::cudnn {
namespace {

constexpr size_t kDefaultPlans = 64;

size_t plan_limit() {
  const char* variable = std::getenv("RAPT_CUDNN_PLANS");
  const std::string_view setting = variable != nullptr ? variable : "";
  if (setting.empty()) return kDefaultPlans;
  size_t limit = 0;
  const char* end = setting.data() + setting.size();
  if (std::from_chars(setting.data(), end, limit).ptr != end || limit == 0)
    throw core::Error(core::Fault::value, "RAPT_CUDNN_PLANS is \"" + std::string(setting) +
                                              "\"; it needs a whole number above 0");
  return limit;
}

// Refusals are kept like plans, so that cuDNN is asked once. What it throws is not kept.
std::shared_ptr<const Plan> plan_for(PlanKey key) {
  const DeviceGuard guard(key.device);
  key.context = current_context_id();
  // Never destroyed: at exit, CUDA may have shut down first.
  static auto* const plans = new RecentCache<PlanKey, Plan>(plan_limit);
  return plans->get(key, [&key] {
    ++plans_built;
    return Plan(key);
  });
}

bool decode_takes(const core::Problem& problem, const core::Device& device) {
  return sm80_decode_kernel.is_default_for(problem, device) &&
         sm80_decode_kernel.can_implement(problem, device);
}

}  // namespace

Call::Call(const core::Problem& problem, const Batching& batching, const core::Device& device,
           void* workspace)
    : device_(device), arena_(workspace) {
  pass_.problem = problem;
  pass_.batching = batching;
  prepare_decodes();
  pass_.portions = arena_.take<Portion>(problem.batch);
  pass_.left_over = arena_.take<int32_t>(problem.batch);
  pass_.first_rows = arena_.take<int32_t>(int64_t{problem.batch} + 1);
  if (core::has_quantized_input(problem)) pass_.scalars = arena_.take<Scalars>(1);

  // Head-major strides would change, and the plan with them, with the number of queries.
  const auto [q, k, v, out] = stored_axes(problem);
  const auto stays = [&](const Axes& axes) { return !batching.cuts || is_token_major(axes); };
  pass_.q = problem.q;
  if (!stays(q)) pass_.q = take_like_queries(problem.q.element, problem.qk_dim);
  const core::Element element = result_element(problem, device);
  core::View result = problem.out;
  if (!stays(out) || element != result.element) result = take_like_queries(element, problem.v_dim);
  pieces_ = prepare_plan(batching, result, pass_.pieces);
  if (batching.split_slots > 0) {
    const int64_t rows = most_partial_rows(problem, batching);
    splits_ = prepare_plan(batching_of_splits(batching),
                           take_token_major(element, rows, problem.v_dim), pass_.splits);
  }
  if (is_mxfp8(problem)) {
    exports_ = {scale_export(problem.q, q), scale_export(problem.k, k), scale_export(problem.v, v)};
    for (size_t i = 0; i < exports_.size(); ++i)
      pieces_.buffers.tiled_scales[i] = exports_[i].tiled =
          arena_.take<uint8_t>(exports_[i].bytes());
  }
  prepare_left_over();
}

core::View Call::take_token_major(core::Element element, int64_t tokens, int64_t dim) {
  const int64_t token_stride = pass_.problem.q_heads * dim;
  return {.data = arena_.take<char>(tokens * token_stride * core::bytes_of(element)),
          .head_stride = dim,
          .token_stride = token_stride,
          .dim_stride = 1,
          .element = element};
}

core::View Call::take_like_queries(core::Element element, int64_t dim) {
  const core::Tokens& queries = pass_.problem.queries;
  core::View view = take_token_major(element, pass_.problem.query_capacity(), dim);
  if (queries.storage == core::Storage::dense)
    view.outer_stride = queries.capacity * view.token_stride;
  return view;
}

Call::PlanLaunch Call::prepare_plan(const Batching& batching, const core::View& out, Slots& slots) {
  core::Problem told = pass_.problem;
  static_cast<core::View&>(told.q) = pass_.q;
  static_cast<core::View&>(told.out) = out;
  const std::shared_ptr<const Plan> plan = plan_for(plan_key(told, batching, device_.index));
  const int64_t entries = int64_t{batching.slots} + 1;
  slots = {
      .told = {.q_lens = arena_.take<int32_t>(entries),
               .kv_lens = arena_.take<int32_t>(entries),
               .q_offsets = arena_.take<int64_t>(entries),
               .k_offsets = arena_.take<int64_t>(entries),
               .v_offsets = arena_.take<int64_t>(entries),
               .out_offsets = arena_.take<int64_t>(entries),
               .page_table = arena_.take<int32_t>(entries * batching.table_pages)},
      .sources = arena_.take<KeySource>(entries),
      .out = out,
      .lse = arena_.take<float>(int64_t{batching.slots} * told.q_heads * batching.piece_queries)};
  return {plan,
          {.q = told.q.data,
           .k = told.k.data,
           .v = told.v.data,
           .out = out.data,
           .lse = slots.lse,
           .told = slots.told,
           .scalars = pass_.scalars,
           .workspace = arena_.take<char>(static_cast<int64_t>(plan->workspace_bytes()))}};
}

Call::OwnLaunch Call::prepare_own(const core::Implementation& kernel,
                                  const core::Problem& problem) {
  return {&kernel, problem,
          arena_.take<char>(static_cast<int64_t>(kernel.workspace_bytes(problem, device_)))};
}

// cuDNN would give each head of a decode a whole tile of queries, and read its keys for each.
void Call::prepare_decodes() {
  core::Problem& problem = pass_.problem;
  core::Problem decodes = problem;
  decodes.served.most = decode_most_queries(problem);
  if (!is_step(problem) || problem.queries.capacity <= decodes.served.most ||
      !decode_takes(decodes, device_))
    return;
  decodes_ = prepare_own(sm80_decode_kernel, decodes);
  problem.served.least = decodes.served.most + 1;
  problem.fills_out = problem.fills_lse = false;
}

void Call::prepare_left_over() {
  core::Problem problem = pass_.problem;
  problem.queries.lens = {pass_.left_over, 1};
  if (problem.queries.storage == core::Storage::packed)
    problem.queries.offsets = {pass_.first_rows, 1};
  problem.served.least = 1;
  problem.fills_out = problem.fills_lse = false;
  const bool decodes =
      problem.queries.capacity <= queries_in_warp(problem) && decode_takes(problem, device_);
  left_over_ = prepare_own(decodes ? sm80_decode_kernel : sm80_prefill_kernel, problem);
}

const std::string& Call::refusal() const {
  const bool splits_tell = splits_.plan != nullptr && pieces_.plan->refusal().empty();
  return (splits_tell ? splits_ : pieces_).plan->refusal();
}

void Call::OwnLaunch::run(core::Launch launch) const {
  launch.workspace = workspace;
  if (kernel != nullptr) kernel->launch(problem, launch);
}

void Call::run(const core::Launch& launch) const {
  // A plan that was judged may since have been evicted, and failed to build again.
  if (!refusal().empty()) throw core::Error(core::Fault::device, refusal());
  launch_setup(pass_, launch);
  if (is_mxfp8(pass_.problem))
    for (const core::ScaleTiles& tiles : exports_) move_tiled_scales(tiles, launch);
  for (const PlanLaunch* each : {&splits_, &pieces_})
    if (each->plan != nullptr) each->plan->run(each->buffers, launch.stream);
  launch_finish(pass_, launch);
  left_over_.run(launch);
  // Last, since their rows lie in the gaps between cuDNN's, which another chip's engine might fill.
  decodes_.run(launch);
}

}  // namespace rapt::cuda::cudnn
