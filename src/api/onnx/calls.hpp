// Explaining and running an operator: Attention, or a class with its members.
#pragma once

#include "api/dispatch/call_log.hpp"
#include "api/dispatch/execution.hpp"
#include "api/dispatch/kernel_table.hpp"
#include "api/onnx/steps.hpp"
#include "api/validate/sizes.hpp"

namespace rapt::api::onnx {

inline size_t workspace_bytes(const Steps& steps, const core::Kernel& kernel,
                              const core::Device& device) {
  return steps.scratch_bytes() +
         (has_rows(steps.problem) ? kernel.workspace_bytes(steps.problem, device) : 0);
}

template <class Operator, class Args>
rapt_explanation explain(const Args& args, const rapt_context* context) {
  const Operator call(args);
  Steps steps;
  call.plan(steps);
  call.footprint().require_one_device();
  const Execution execution(context, call.device());
  const core::Device& device = execution.launch().device;
  std::string& declined = fresh_declined();
  const core::Kernel& kernel =
      execution.choose_kernel(steps.problem, call.lengths_have_memory(), args.kernel, &declined);
  return {sizeof(rapt_explanation), kernel.name,
          padded_workspace(workspace_bytes(steps, kernel, device)), declined.c_str(), nullptr};
}

template <class Operator, class Args>
void run(const Args& args, const rapt_context* context, const char** kernel_name) {
  const Operator call(args);
  Steps steps;
  call.plan(steps);
  Execution execution(context, call.device());
  const core::Launch& launch = execution.launch();
  call.check_memory(launch);
  const core::Kernel& kernel =
      execution.choose_kernel(steps.problem, call.lengths_have_memory(), args.kernel);
  if (kernel_name != nullptr) *kernel_name = kernel.name;
  log_call(steps.problem, kernel);
  if (call.footprint().writes_nothing()) return;
  execution.reserve_workspace(workspace_bytes(steps, kernel, launch.device), call.footprint());
  if (steps.scratch_bytes() > 0) {
    steps = Steps(launch.workspace);  // now that the scratch memory has an address
    call.plan(steps);
  }
  steps.run(kernel, launch);
  execution.finish(steps.problem.out.data);
}

}  // namespace rapt::api::onnx
