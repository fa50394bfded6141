#include "api/dispatch/kernel_table.hpp"

#include <algorithm>
#include <optional>

#include "api/dispatch/kernel_call.hpp"
#include "api/dispatch/repacked_kernels.hpp"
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

// Each device's kernels are adjacent in the table, and the CPU's come last.
std::span<const Kernel> kernels_of(const core::Device& device) {
  const std::span<const Kernel> all = *table;
  const size_t cpu_kernels = cpu::kernels().size();
  return device.kind == core::DeviceKind::cpu ? all.last(cpu_kernels)
                                              : all.first(all.size() - cpu_kernels);
}

// Calls stops_at(kernel, whether the caller prefers it) in the order of dispatch, and returns the
// first kernel for which that is true, or null. Every call runs this, so it builds no list.
template <class StopsAt>
const Kernel* find_in_order(const core::Device& device, const Preference& preference,
                            const StopsAt& stops_at) {
  const auto& first = preference.first;
  for (auto each = first.begin(); each != first.end(); ++each) {
    const bool is_repeated = std::find(first.begin(), each, *each) != each;
    if ((*each)->device == device.kind && !is_repeated && stops_at(**each, true)) return *each;
  }
  const std::span<const Kernel> kernels = kernels_of(device);
  for (const bool leading : {true, false}) {
    for (const Kernel& kernel : kernels) {
      const bool leads = kernel.leads_on != nullptr && kernel.leads_on(device);
      if (leads != leading || (!first.empty() && std::ranges::count(first, &kernel) > 0)) continue;
      if (stops_at(kernel, false)) return &kernel;
    }
  }
  return nullptr;
}

// A kernel that cannot write a quantised output gets a float32 one, so that is all it must serve.
class Demand {
 public:
  explicit Demand(const core::Problem& problem) : problem_(problem) {
    if (core::is_quantized(problem.out)) in_floats_ = with_float32_out(problem);
    features_ = core::features_of(least());
  }

  [[nodiscard]] const core::Problem& whole() const { return problem_; }
  [[nodiscard]] const core::Problem& least() const { return in_floats_ ? *in_floats_ : problem_; }
  [[nodiscard]] core::Features features() const { return features_; }

 private:
  const core::Problem& problem_;
  std::optional<core::Problem> in_floats_;
  core::Features features_;
};

Support support_of(const Kernel& kernel, const Demand& demand, const core::Device& device,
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
  if (const Support declared{kernel.features.refusal_of(demand.features())}; !declared)
    return declared;
  if (!requested && kernel.is_default_for != nullptr) {
    if (const Support suits = kernel.is_default_for(demand.whole(), device); !suits) return suits;
  }
  return kernel.can_implement != nullptr ? kernel.can_implement(demand.least(), device) : Support{};
}

}  // namespace

std::span<const Kernel> kernel_table() { return *table; }

const Kernel& kernel_named(std::string_view name, const char* source) {
  for (const std::span<const Kernel> kernels : {kernel_table(), repacked_kernels()}) {
    for (const Kernel& kernel : kernels) {
      if (kernel.name == name) return kernel;
    }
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
  find_in_order(device, preference, [&](const Kernel& kernel, bool /*preferred*/) {
    order.push_back(&kernel);
    return false;
  });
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
  const Demand demand(problem);
  if (forced != nullptr) {
    const Kernel& kernel = kernel_named(forced);
    if (const Support support = support_of(kernel, demand, device, preference, true); !support)
      fail(core::Fault::unsupported, "kernel ", forced,
           " cannot serve this call: ", support.refusal);
    return kernel;
  }
  const char* last_refusal = "there is none";
  const auto note = [&](const Kernel& kernel, const char* reason) {
    if (declined != nullptr) declined->append(kernel.name).append(": ").append(reason).append("\n");
  };
  bool was_preferred = false;
  const Kernel* chosen =
      find_in_order(device, preference, [&](const Kernel& kernel, bool preferred) {
        const Support support = support_of(kernel, demand, device, preference, preferred);
        was_preferred = preferred;
        if (!support) note(kernel, last_refusal = support.refusal);
        return bool{support};
      });
  if (chosen == nullptr)
    fail(core::Fault::unsupported,
         "no kernel for the tensors' device takes this call. The last says: ", last_refusal);
  const Kernel* repacked =
      was_preferred ? nullptr : faster_repacked_kernel(demand.least(), device, *chosen);
  if (repacked == nullptr || !repacked->features.includes(demand.features())) return *chosen;
  note(*chosen, "reading the inputs in place is slower than repacking them first");
  return *repacked;
}

bool is_tuned(const Kernel& kernel) {
  return kernel.is_installed == nullptr && !kernel.features.has(core::Feature::float64);
}

const Kernel* choose_tuned_kernel(const core::Problem& problem, const core::Device& device) {
  const Demand demand(problem);
  return find_in_order(device, {}, [&](const Kernel& kernel, bool /*preferred*/) {
    return is_tuned(kernel) && support_of(kernel, demand, device, {}, false);
  });
}

std::string& fresh_declined() { return declined_lines.get().erase(); }

}  // namespace rapt::api
