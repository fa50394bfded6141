#include "runner.hpp"

#include "exiting.hpp"
#include "host_threads.hpp"

namespace rapt::python {
namespace {

constexpr uint8_t kUnsignedCode = 1;
constexpr rapt_dtype kBytes = kUnsignedCode << 8 | 8;

}  // namespace

Runner::Runner(Tensors& tensors) : tensors_(tensors) {
  context_.size = sizeof context_;
  if (tensors.leader().device.kind != RAPT_CUDA) {
    follow_host_threads(context_, tensors.kind());
    return;
  }
  context_.stream = tensors.stream();
  // A framework that shows no stream cannot be told to wait for ours.
  context_.synchronize = tensors.kind().has_stream ? 0 : 1;
  // Its allocator orders reuse by stream.
  context_.allocator = this;
  context_.allocate = [](void* self, size_t bytes) {
    auto& runner = *static_cast<Runner*>(self);
    void* memory = runner.allocate_directly(static_cast<int64_t>(bytes));
    return memory != nullptr ? memory : runner.allocate_in_python(static_cast<int64_t>(bytes));
  };
}

Runner::~Runner() {
  if (workspace_ != nullptr && workspace_->deleter != nullptr) workspace_->deleter(workspace_);
}

void* Runner::allocate_directly(int64_t bytes) {
  const dlpack::ExchangeApi* exchange = tensors_.kind().exchange;
  // What a graph may have to keep is allocated as a Python object.
  if (exchange == nullptr || tensors_.kind().lends_to_graphs) return nullptr;
  dlpack::Tensor prototype;
  prototype.device = {dlpack::kCuda, tensors_.leader().device.index};
  prototype.ndim = 1;
  prototype.dtype = {kUnsignedCode, 8, 1};
  prototype.shape = &bytes;
  // A failure is met again in Python, where it raises the framework's own exception.
  const auto ignore_error = [](void*, const char*, const char*) {};
  dlpack::ManagedTensor* allocated = nullptr;
  if (exchange->allocate(&prototype, &allocated, nullptr, ignore_error) != 0) return nullptr;
  workspace_ = allocated;
  return static_cast<char*>(allocated->tensor.data) + allocated->tensor.byte_offset;
}

void* Runner::allocate_in_python(int64_t bytes) {
  take_gil();
  rapt_tensor workspace{};
  try {
    workspace = tensors_.describe({&bytes, 1}, kBytes);
    tensors_.allocate("the workspace", workspace);
  } catch (const std::exception&) {
    allocation_error_ = std::current_exception();
  }
  thread_ = PyEval_SaveThread();
  return workspace.data;
}

void Runner::take_gil() {
  or_sleep_through_exit([this] { PyEval_RestoreThread(thread_); });
}

}  // namespace rapt::python
