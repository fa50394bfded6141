// The cuDNN kernel's table entry, and its calls.
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/per_thread.hpp"
#include "cuda/cudnn/library.hpp"
#include "cuda/cudnn/passes.hpp"
#include "cuda/cudnn/plans_built.hpp"
#include "cuda/cudnn/recent_cache.hpp"
#include "cuda/cudnn/rules.hpp"
#include "cuda/cudnn/tiled_scales.hpp"
#include "cuda/ops/quantize.hpp"
#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda::cudnn {
namespace {

using core::Support;

constexpr size_t kDefaultPlans = 64;

// A refusal outlives its plan, which another thread may evict.
const core::PerThread<std::string> reasons;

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

// It loads cuDNN, and compiles a plan for a shape that it takes.
Support can_implement(const core::Problem& problem, const core::Device& device) {
  for (const Support support :
       {tensor_cores_can_implement(problem), can_implement_options(problem)}) {
    if (!support) return support;
  }
  if (!has_aligned_rows(problem.out, 16))
    return Support::cannot("it needs contiguous rows of out that start on 16 bytes");
  if (!library().fault.empty()) return Support::cannot(library().fault.c_str());
  if (const Support support = library_can_implement_8_bit(problem, device, library().version);
      !support)
    return support;
  if (problem.queries.capacity == 1 && has_faulty_decode(library().version, device))
    return Support::cannot("on this GPU, cuDNN 9.19 to 9.25.0 gives wrong results for one query");

  std::string& reason = reasons.get();
  try {
    reason = plan_for(plan_key(problem, device))->refusal();
  } catch (const core::Error& error) {
    if (error.fault() == core::Fault::value) throw;
    reason = error.what();
  }
  return reason.empty() ? Support{} : Support::cannot(reason.c_str());
}

// A problem with its plan, and its workspace laid out.
struct Call {
  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : key(plan_key(problem, device)), plan(plan_for(key)), arena(workspace) {
    // The plan that was judged may since have been evicted, and failed to build again.
    if (!plan->refusal().empty()) throw core::Error(core::Fault::device, plan->refusal());
    scratch.q_lens = arena.take<int32_t>(problem.batch);
    scratch.kv_lens = arena.take<int32_t>(problem.batch);
    const int64_t rows = problem.query_capacity() * problem.q_heads;
    scratch.lse = arena.take<float>(rows);
    if (core::has_quantized_input(problem)) scratch.scalars = arena.take<Scalars>(1);
    if (key.out_element == core::Element::e4m3)
      scratch.out_fp8 = arena.take<uint8_t>(rows * problem.v_dim);
    if (is_mxfp8(problem)) {
      exports = {scale_export(problem.q, key.q), scale_export(problem.k, key.k),
                 scale_export(problem.v, key.v)};
      for (size_t i = 0; i < exports.size(); ++i)
        scratch.tiled_scales[i] = exports[i].tiled = arena.take<uint8_t>(exports[i].bytes());
    }
    scratch.workspace = arena.take<char>(static_cast<int64_t>(plan->workspace_bytes()));
  }

  PlanKey key;
  std::shared_ptr<const Plan> plan;
  Arena arena;
  Scratch scratch;
  std::array<core::ScaleTiles, 3> exports;
};

size_t workspace_bytes(const core::Problem& problem, const core::Device& device) {
  return Call(problem, device, nullptr).arena.used();
}

void run(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const Call call(problem, launch.device, launch.workspace);
  const Pass pass{problem, call.scratch, call.key.band.diagonal};
  if (call.key.has_lengths || call.key.scaling == core::Scaling::per_head)
    launch_setup(pass, launch);
  if (is_mxfp8(problem))
    for (const core::ScaleTiles& tiles : call.exports) move_tiled_scales(tiles, launch);
  call.plan->run(problem, call.scratch, launch.stream);
  launch_finish(pass, launch);
}

}  // namespace

}  // namespace rapt::cuda::cudnn

namespace rapt::cuda {

extern constexpr core::Implementation cudnn_kernel{
    .features = cudnn::kFeatures,
    .can_implement = cudnn::can_implement,
    .is_default_for = [](const core::Problem& problem,
                         const core::Device&) { return cudnn::is_worth_a_plan(problem); },
    .leads_on = cudnn::is_sm100,
    .is_installed = [] { return cudnn::library().fault.empty(); },
    .workspace_bytes = cudnn::workspace_bytes,
    .launch = cudnn::run};

}  // namespace rapt::cuda
