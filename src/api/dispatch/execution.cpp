#include "api/dispatch/execution.hpp"

#include <cstdlib>

#include "api/dispatch/kernel_table.hpp"
#include "api/sized.hpp"
#include "cuda/backend.hpp"

namespace rapt::api {
namespace {

core::Problem with_full_sequences(core::Problem problem) {
  for (core::Tokens* tokens : {&problem.queries, &problem.keys})
    *tokens = {
        core::Storage::dense, core::lesser<int64_t>(tokens->capacity, core::kMaxTokens), {}, {}};
  problem.kv_starts = problem.q_offsets = {};
  problem.fills_out = problem.fills_lse = false;  // Only a packed batch has rows to fill.
  return problem;
}

}  // namespace

size_t padded_workspace(size_t bytes) { return bytes > 0 ? bytes + core::kWorkspaceAlignment : 0; }

Execution::Execution(const rapt_context* context, rapt_device device) {
  if (context != nullptr) context_ = read_sized(context, "context");
  if (context_.parallel_for != nullptr && context_.threads < 1)
    bad_value("context.threads is ", context_.threads, "; with parallel_for it needs 1 or more");
  if (device.kind != RAPT_CPU) launch_.device = cuda::describe_device(device.index);
  launch_.stream = context_.stream;
  launch_.threads = {context_.parallel_for, context_.pool, context_.threads};
}

const core::Kernel& Execution::choose_kernel(const core::Problem& problem, bool lengths_have_memory,
                                             const char* forced, std::string* declined) const {
  const Preference preference = read_preference(context_.cudnn, launch_.device);
  if (on_cpu() && !lengths_have_memory)
    return api::choose_kernel(with_full_sequences(problem), launch_.device, forced, declined,
                              preference);
  return api::choose_kernel(problem, launch_.device, forced, declined, preference);
}

void Execution::reserve_workspace(size_t bytes, const Footprint& tensors) {
  size_t padded = padded_workspace(bytes);
  if (padded == 0) return;
  void* memory = context_.workspace;
  if (memory != nullptr && context_.workspace_bytes >= padded) {
    const auto length = static_cast<int64_t>(padded);
    const rapt_tensor taken{memory, RAPT_UINT8, 1, &length, nullptr, tensors.first.device()};
    tensors.require_clear_of(Tensor({"context.workspace"}, taken));
  } else if (context_.allocate != nullptr) {
    memory = context_.allocate(context_.allocator, padded);
  } else if (on_cpu()) {
    heap_ = {std::malloc(padded), [](void* block) { std::free(block); }};
    memory = heap_.get();
  } else {
    bad_value("context.workspace has ", memory == nullptr ? 0 : context_.workspace_bytes,
              " bytes; this call needs ", padded);
  }
  if (memory == nullptr)
    fail(core::Fault::out_of_memory, "no memory for a workspace of ", padded, " bytes");
  launch_.workspace = std::align(core::kWorkspaceAlignment, bytes, memory, padded);
}

void Execution::finish(const void* written) const {
  if (context_.synchronize == 0 || on_cpu()) return;
  char nothing = 0;
  cuda::copy_to_host(&nothing, written, 0, launch_);
}

}  // namespace rapt::api
