// A call whose sequences share a prefix, as four steps: a plan, attention of each sequence over
// its other keys, attention of all the queries over the prefix, and a merge.
#pragma once

#include "api/dispatch/execution.hpp"
#include "api/validate/attention_call.hpp"

namespace rapt::api {

// Whether a call with `shared_prefix` is to take those steps, and not to run as if it had none.
// With a forced kernel it does so even where that cannot pay.
core::Support shares_prefix(const AttentionCall& call, const core::Device& device,
                            const char* forced);

struct Sharing {
  bool is_forced = false;
  bool splits_prefix = false;  // else the prefix is one sequence, which its kernel may split
};

class SharedPrefixCall {
 public:
  // For a call that shares_prefix. `call` must outlive this.
  SharedPrefixCall(const AttentionCall& call, const Execution& execution, const char* forced,
                   std::string* declined = nullptr);

  [[nodiscard]] const core::Kernel& prefix_kernel() const { return *prefix_kernel_; }
  [[nodiscard]] const core::Kernel& own_kernel() const { return *own_kernel_; }
  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }
  void run(const core::Launch& launch) const;

 private:
  const AttentionCall& call_;
  Sharing sharing_;
  const core::Kernel* prefix_kernel_;
  const core::Kernel* own_kernel_;
  size_t own_bytes_;
  size_t workspace_bytes_;
};

}  // namespace rapt::api
