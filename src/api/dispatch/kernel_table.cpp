#include "api/dispatch/kernel_table.hpp"

#include <algorithm>

#include "api/errors.hpp"
#include "core/per_thread.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace rapt::api {
namespace {

using core::Kernel;
using core::Support;

std::vector<Kernel> list_kernels() {
  std::vector<Kernel> table = cuda::kernels();
  table.insert(table.end(), cpu::kernels().begin(), cpu::kernels().end());
  return table;
}

// All made on loading, since a child that was forked while another thread made a function's static
// would wait on it for ever. Never destroyed, since calls may come in while the process exits.
const auto* const table = new std::vector(list_kernels());
[[maybe_unused]] const auto cpu_is_probed = std::ranges::count_if(cpu::kernels(), runs_here);
const core::PerThread<std::string> declined_lines;

Support support_of(const Kernel& kernel, const core::Problem& problem, const core::Device& device,
                   const Preference& preference, bool requested) {
  const bool on_cpu = device.kind == core::DeviceKind::cpu;
  if (kernel.device != device.kind)
    return Support::cannot(on_cpu ? "it runs on a GPU, and the tensors are on the CPU"
                                  : "it runs on the CPU, and the tensors are on a GPU");
  if (&kernel == preference.forbidden) return Support::cannot("the caller's settings forbid it");
  if (kernel.absence != nullptr) return Support::cannot(kernel.absence);
  if (!kernel.runs_on(device))
    return Support::cannot(on_cpu ? "this CPU lacks its instructions"
                                  : "this build has no code of it for this GPU");
  if (!requested && kernel.is_default_for != nullptr &&
      kernel.features.includes(core::features_of(problem))) {
    if (const Support suits = kernel.is_default_for(problem, device); !suits) return suits;
  }
  return kernel.supports(problem, device);
}

}  // namespace

std::span<const Kernel> kernel_table() { return *table; }

const Kernel& kernel_named(std::string_view name, const char* source) {
  for (const Kernel& kernel : kernel_table()) {
    if (kernel.name == name) return kernel;
  }
  std::string names;
  for (const Kernel& kernel : kernel_table()) {
    if (runs_here(kernel)) names.append(names.empty() ? "" : ", ").append(kernel.name);
  }
  bad_value(source, " \"", name, "\"; it needs one of ", names.c_str());
}

std::vector<const Kernel*> dispatch_order(const core::Device& device,
                                          const Preference& preference) {
  std::vector<const Kernel*> order;
  order.reserve(table->size());
  const auto add = [&](const Kernel& kernel) {
    if (kernel.device == device.kind && std::ranges::count(order, &kernel) == 0)
      order.push_back(&kernel);
  };
  for (const Kernel* kernel : preference.first) add(*kernel);
  for (const Kernel& kernel : kernel_table()) {
    if (kernel.leads_on != nullptr && kernel.leads_on(device)) add(kernel);
  }
  for (const Kernel& kernel : kernel_table()) add(kernel);
  return order;
}

bool runs_here(const Kernel& kernel) {
  if (kernel.device == core::DeviceKind::cpu) return kernel.runs_on({});
  for (int index = 0; index < cuda::device_count(); ++index) {
    try {
      if (kernel.runs_on(cuda::describe_device(index)))
        return kernel.is_installed == nullptr || kernel.is_installed();
    } catch (const core::Error&) {
      continue;  // this build has no code for that GPU
    }
  }
  return false;
}

const Kernel& choose_kernel(const core::Problem& problem, const core::Device& device,
                            const char* forced, std::string* declined,
                            const Preference& preference) {
  if (forced != nullptr) {
    const Kernel& kernel = kernel_named(forced);
    if (const Support support = support_of(kernel, problem, device, preference, true); !support)
      fail(core::Fault::unsupported, "kernel ", forced,
           " cannot serve this call: ", support.refusal);
    return kernel;
  }
  const char* last_refusal = "there is none";
  for (const Kernel* kernel : dispatch_order(device, preference)) {
    const bool requested = std::ranges::count(preference.first, kernel) > 0;
    const Support support = support_of(*kernel, problem, device, preference, requested);
    if (support) return *kernel;
    last_refusal = support.refusal;
    if (declined != nullptr)
      declined->append(kernel->name).append(": ").append(support.refusal).append("\n");
  }
  fail(core::Fault::unsupported,
       "no kernel for the tensors' device takes this call. The last says: ", last_refusal);
}

std::string& fresh_declined() { return declined_lines.get().erase(); }

}  // namespace rapt::api
