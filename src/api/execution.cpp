#include "api/execution.hpp"

#include <cstdlib>

#include "api/sized.hpp"
#include "cuda/backend.hpp"

namespace rapt::api {

core::Device describe(rapt_device device) {
  return device.kind == RAPT_CPU ? core::Device{} : cuda::describe_device(device.index);
}

size_t padded_workspace(size_t bytes) { return bytes > 0 ? bytes + core::kWorkspaceAlignment : 0; }

Execution::Execution(const rapt_context* context, rapt_device device) {
  if (context != nullptr) context_ = read_sized(context, "context");
  if (context_.parallel_for != nullptr && context_.threads < 1)
    bad_value("context.threads is ", context_.threads, "; with parallel_for it needs 1 or more");
  launch_.device = describe(device);
  launch_.stream = context_.stream;
  launch_.threads = {context_.parallel_for, context_.pool, context_.threads};
}

void Execution::reserve_workspace(size_t bytes) {
  size_t padded = padded_workspace(bytes);
  if (padded == 0) return;
  void* memory = context_.workspace;
  if (memory == nullptr || context_.workspace_bytes < padded) {
    if (context_.allocate != nullptr) {
      memory = context_.allocate(context_.allocator, padded);
    } else if (on_cpu()) {
      heap_ = {std::malloc(padded), [](void* block) { std::free(block); }};
      memory = heap_.get();
    } else {
      bad_value("context.workspace has ", memory == nullptr ? 0 : context_.workspace_bytes,
                " bytes; this call needs ", padded);
    }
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
