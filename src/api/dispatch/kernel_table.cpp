#include "api/dispatch/kernel_table.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "api/errors.hpp"
#include "core/per_thread.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "cuda/cudnn/entry.hpp"
#include "cuda/cudnn/rules.hpp"

namespace rapt::api {
namespace {

using Fit = core::Support::Fit;

std::vector<const core::Kernel*> list_kernels() {
  std::vector<const core::Kernel*> table{
      &cuda::sm80_decode,  &cuda::sm90_prefill,  &cuda::sm120_prefill,
      &cuda::sm80_prefill, &cuda::cudnn::kernel, &cuda::cuda_general,
  };
  for (const core::Kernel& kernel : cpu::kernels()) table.push_back(&kernel);
  return table;
}

std::vector<const core::Kernel*> list_with_cudnn_first() {
  std::vector<const core::Kernel*> table = list_kernels();
  const auto cudnn = std::find(table.begin(), table.end(), &cuda::cudnn::kernel);
  std::rotate(table.begin(), cudnn, cudnn + 1);
  return table;
}

// All made on loading, since a child that was forked while another thread made a function's static
// would wait on it for ever. Never destroyed, since calls may come in while the process exits.
const auto* const own_first = new std::vector(list_kernels());
const auto* const cudnn_first = new std::vector(list_with_cudnn_first());
[[maybe_unused]] const auto cpu_is_probed =
    std::count_if(cpu::kernels().begin(), cpu::kernels().end(), runs_here);
const core::PerThread<std::string> declined_lines;

// cuDNN is loaded only for a problem that it is then likely to serve.
core::Support support_of_cudnn(const core::Problem& problem, const core::Device& device,
                               CudnnPreference preference) {
  if (preference == CudnnPreference::forbid)
    return core::Support::cannot("RAPT_CUDNN or the caller's options forbid it");
  if (preference == CudnnPreference::none) {
    const core::Support support = cuda::cudnn::is_worth_a_plan(problem);
    if (support.fit != Fit::takes) return support;
  }
  return cuda::cudnn::kernel.can_implement(problem, device);
}

core::Support support_of(const core::Kernel& kernel, const core::Problem& problem,
                         const core::Device& device, CudnnPreference cudnn) {
  const bool on_cpu = device.kind == core::DeviceKind::cpu;
  if (kernel.device != device.kind)
    return core::Support::cannot(on_cpu ? "it runs on a GPU, and the tensors are on the CPU"
                                        : "it runs on the CPU, and the tensors are on a GPU");
  if (&kernel == &cuda::cudnn::kernel) return support_of_cudnn(problem, device, cudnn);
  if (!kernel.available(device))
    return core::Support::cannot(on_cpu ? "this CPU lacks its instructions"
                                        : "this build has no code of it for this GPU");
  return kernel.can_implement(problem, device);
}

const core::Kernel& kernel_named(const char* name) {
  for (const core::Kernel* kernel : kernel_table()) {
    if (std::strcmp(kernel->name, name) == 0) return *kernel;
  }
  std::string names;
  for (const core::Kernel* kernel : kernel_table()) {
    if (runs_here(*kernel)) names.append(names.empty() ? "" : ", ").append(kernel->name);
  }
  bad_value("kernel is \"", name, "\"; it needs one of ", names.c_str());
}

}  // namespace

std::span<const core::Kernel* const> kernel_table() { return *own_first; }

std::span<const core::Kernel* const> dispatch_order(const core::Device& device,
                                                    CudnnPreference cudnn) {
  return cudnn == CudnnPreference::prefer || cuda::cudnn::is_sm100(device) ? *cudnn_first
                                                                           : *own_first;
}

bool runs_here(const core::Kernel& kernel) {
  if (kernel.device == core::DeviceKind::cpu) return kernel.available({});
  for (int index = 0; index < cuda::device_count(); ++index) {
    try {
      if (kernel.available(cuda::describe_device(index))) return true;
    } catch (const core::Error&) {
      continue;  // this build has no code for that GPU
    }
  }
  return false;
}

const core::Kernel& choose_kernel(const core::Problem& problem, const core::Device& device,
                                  const char* forced, std::string* declined,
                                  CudnnPreference cudnn) {
  if (forced != nullptr) {
    const core::Kernel& kernel = kernel_named(forced);
    if (cudnn == CudnnPreference::none) cudnn = CudnnPreference::prefer;  // forcing is asking
    const core::Support support = support_of(kernel, problem, device, cudnn);
    if (support.fit == Fit::cannot)
      fail(core::Fault::unsupported, "kernel ", forced,
           " cannot serve this call: ", support.reason);
    return kernel;
  }
  for (const core::Kernel* kernel : dispatch_order(device, cudnn)) {
    if (kernel->device != device.kind) continue;
    const core::Support support = support_of(*kernel, problem, device, cudnn);
    if (support.fit == Fit::takes) return *kernel;
    if (declined != nullptr)
      declined->append(kernel->name).append(": ").append(support.reason).append("\n");
  }
  fail(core::Fault::unsupported, "no kernel of this build can run on the tensors' device");
}

std::string& fresh_declined() { return declined_lines.get().erase(); }

}  // namespace rapt::api
