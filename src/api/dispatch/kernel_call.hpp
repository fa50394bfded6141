// A problem with the kernel that runs it. Where that cannot write a quantised output,
// it writes float32 to the workspace, and a pass rounds that.
#pragma once

#include "api/dispatch/execution.hpp"
#include "core/ops/quantize_results.hpp"

namespace rapt::api {

// The problem with compact float32 results at `memory`, in place of its quantised output.
core::Problem with_float32_out(core::Problem problem, void* memory = nullptr);
size_t float32_out_bytes(const core::Problem& problem);

// It may have no rows.
void quantize_results(const core::QuantizeResults& step, const core::Launch& launch);

class KernelCall {
 public:
  // The arguments are those of Execution::choose_kernel. `problem` must outlive this.
  KernelCall(const core::Problem& problem, const Execution& execution, bool lengths_have_memory,
             const char* forced, std::string* declined = nullptr);

  [[nodiscard]] const core::Kernel& kernel() const { return *kernel_; }

  // These two need a problem that has rows.
  [[nodiscard]] size_t workspace_bytes(const core::Device& device) const;
  void run(const core::Launch& launch) const;

 private:
  const core::Problem& problem_;
  const core::Kernel* kernel_;
  bool needs_pass_ = false;
};

}  // namespace rapt::api
