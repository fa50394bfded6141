// Explaining and running an operator, which is Attention or GroupQueryAttention.
#pragma once

#include "api/execution.hpp"
#include "api/kernel_table.hpp"
#include "api/onnx/steps.hpp"

namespace rapt::api::onnx {

inline const core::Kernel& choose_kernel(const Steps& steps, const Execution& execution,
                                         const char* forced, std::string* declined = nullptr) {
  core::Problem problem = steps.problem;
  // CPU kernels judge by the lengths' values, and an earlier step has yet to write these.
  if (execution.on_cpu() && steps.rotary_append) problem.queries.lens = problem.keys.lens = {};
  return api::choose_kernel(problem, execution.launch().device, forced, declined,
                            execution.cudnn());
}

inline size_t workspace_bytes(const Steps& steps, const core::Kernel& kernel,
                              const core::Device& device) {
  return steps.scratch_bytes() +
         (steps.has_rows() ? kernel.workspace_bytes(steps.problem, device) : 0);
}

template <class Operator, class Args>
rapt_explanation explain(const Args& args, const rapt_context* context) {
  thread_local std::string declined;
  declined.clear();
  const Operator call(args);
  Steps steps;
  call.plan(steps);
  const Execution execution(context, call.device());
  const core::Device& device = execution.launch().device;
  const core::Kernel& kernel = choose_kernel(steps, execution, args.kernel, &declined);
  return {sizeof(rapt_explanation), kernel.name,
          padded_workspace(workspace_bytes(steps, kernel, device)), declined.c_str()};
}

template <class Operator, class Args>
void run(const Args& args, const rapt_context* context, const char** kernel_name) {
  const Operator call(args);
  Steps steps;
  call.plan(steps);
  Execution execution(context, call.device());
  const core::Launch& launch = execution.launch();
  call.check_memory(launch);
  const core::Kernel& kernel = choose_kernel(steps, execution, args.kernel);
  execution.reserve_workspace(workspace_bytes(steps, kernel, launch.device));
  if (steps.scratch_bytes() > 0) {
    steps = Steps(launch.workspace);  // now that the scratch memory has an address
    call.plan(steps);
  }
  steps.run(kernel, launch);
  execution.finish(steps.problem.out.data);
  if (kernel_name != nullptr) *kernel_name = kernel.name;
}

}  // namespace rapt::api::onnx
