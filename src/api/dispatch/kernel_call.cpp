#include "api/dispatch/kernel_call.hpp"

#include "cpu/ops/quantize_results.hpp"
#include "cuda/ops/quantize_results.hpp"

namespace rapt::api {
namespace {

// Rows start on 16 bytes, which suits every kernel.
int64_t floats_in_row(const core::Problem& problem) {
  return core::round_up<int64_t>(problem.v_dim, 4);
}

}  // namespace

core::Problem with_float32_out(core::Problem problem, void* memory) {
  const int64_t row = floats_in_row(problem);
  const int64_t token = problem.q_heads * row;
  const bool packed = problem.queries.storage == core::Storage::packed;
  problem.out = {{memory, packed ? 0 : problem.queries.capacity * token, row, token, 1}, {}};
  problem.fills_out = false;
  return problem;
}

size_t float32_out_bytes(const core::Problem& problem) {
  const int64_t floats = problem.query_capacity() * problem.q_heads * floats_in_row(problem);
  return core::round_up(floats * sizeof(float), core::kWorkspaceAlignment);
}

void quantize_results(const core::QuantizeResults& step, const core::Launch& launch) {
  if (step.rows() == 0 || step.problem.v_dim == 0) return;
  const bool on_cpu = launch.device.kind == core::DeviceKind::cpu;
  (on_cpu ? cpu::quantize_results : cuda::quantize_results)(step, launch);
}

KernelCall::KernelCall(const core::Problem& problem, const Execution& execution,
                       bool lengths_have_memory, const char* forced, std::string* declined)
    : problem_(problem),
      kernel_(&execution.choose_kernel(problem, lengths_have_memory, forced, declined)) {
  if (!core::is_quantized(problem.out)) return;
  const core::Support writes = kernel_->supports(problem, execution.launch().device);
  needs_pass_ = !writes;
  if (needs_pass_ && declined != nullptr)
    declined->append("out: a second launch rounds the kernel's float32 results, since ")
        .append(writes.refusal)
        .append("\n");
}

size_t KernelCall::workspace_bytes(const core::Device& device) const {
  if (!needs_pass_) return kernel_->workspace_bytes(problem_, device);
  return float32_out_bytes(problem_) + kernel_->workspace_bytes(with_float32_out(problem_), device);
}

void KernelCall::run(const core::Launch& launch) const {
  if (!needs_pass_) return kernel_->launch(problem_, launch);
  const core::Problem in_floats = with_float32_out(problem_, launch.workspace);
  core::Launch of_kernel = launch;
  of_kernel.workspace = static_cast<char*>(launch.workspace) + float32_out_bytes(problem_);
  kernel_->launch(in_floats, of_kernel);
  quantize_results({problem_, in_floats.out}, launch);
}

}  // namespace rapt::api
