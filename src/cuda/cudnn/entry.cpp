// The cudnn kernel's table entry.
#include "core/per_thread.hpp"
#include "cuda/cudnn/call.hpp"
#include "cuda/cudnn/library.hpp"
#include "cuda/cudnn/rules.hpp"
#include "cuda/cudnn/versions.hpp"
#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda::cudnn {
namespace {

using core::Support;

// A refusal outlives its plan, which another thread may evict.
const core::PerThread<std::string> reasons;

// It loads cuDNN, and compiles the plans for a call that it takes.
Support can_implement(const core::Problem& problem, const core::Device& device) {
  for (const Support support :
       {tensor_cores_can_implement(problem), can_implement_sizes(problem)}) {
    if (!support) return support;
  }
  const Batching batching = choose_batching(problem, device);
  if (const Support support = can_implement_options(problem, batching); !support) return support;
  if (!has_aligned_rows(problem.out, 16))
    return Support::cannot("it needs contiguous rows of out that start on 16 bytes");
  if (!library().fault.empty()) return Support::cannot(library().fault.c_str());
  if (const Support support = version_serves(problem, batching, device, library().version);
      !support)
    return support;

  std::string& reason = reasons.get();
  try {
    reason = Call(problem, batching, device, nullptr).refusal();
  } catch (const core::Error& error) {
    if (error.fault() == core::Fault::value) throw;
    reason = error.what();
  }
  return reason.empty() ? Support{} : Support::cannot(reason.c_str());
}

size_t workspace_bytes(const core::Problem& problem, const core::Device& device) {
  return Call(problem, choose_batching(problem, device), device, nullptr).workspace_bytes();
}

void run(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  Call(problem, choose_batching(problem, launch.device), launch.device, launch.workspace)
      .run(launch);
}

}  // namespace

}  // namespace rapt::cuda::cudnn

namespace rapt::cuda {

extern constexpr core::Implementation cudnn_kernel{
    .features = cudnn::kFeatures,
    .can_implement = cudnn::can_implement,
    .is_default_for = cudnn::is_default_for,
    .leads_on = cudnn::is_sm100,
    .is_installed = [] { return cudnn::library().fault.empty(); },
    .workspace_bytes = cudnn::workspace_bytes,
    .launch = cudnn::run};

}  // namespace rapt::cuda
