#include "onnxruntime/attention_kernel.hpp"

namespace rapt::ort {
namespace {

void run_on_session_threads(void* context, void (*task)(void*, size_t), void* argument,
                            size_t count) {
  // It fails only if a task throws, and rapt's do not.
  succeeded(api().KernelContext_ParallelFor(static_cast<const OrtKernelContext*>(context), task,
                                            count, 0, argument));
}

std::string node_name(const OrtKernelInfo* info) {
  size_t size = 0;
  check(api().KernelInfo_GetNodeName(info, nullptr, &size));
  std::string name(size, '\0');
  check(api().KernelInfo_GetNodeName(info, name.data(), &size));
  name.pop_back();
  return name;
}

}  // namespace

void check_rapt(rapt_status status) {
  switch (status) {
    case RAPT_OK: return;
    case RAPT_ERROR_VALUE:
    case RAPT_ERROR_TYPE: throw Error(ORT_INVALID_ARGUMENT, rapt_last_error());
    case RAPT_ERROR_UNSUPPORTED: throw Error(ORT_NOT_IMPLEMENTED, rapt_last_error());
    default: throw Error(ORT_FAIL, rapt_last_error());
  }
}

int64_t host_integer(const Tensor& tensor, const std::string& name) {
  if (!tensor.present() || tensor.elements() != 1)
    throw Error(ORT_INVALID_ARGUMENT,
                name + " has shape " + tensor.describe_shape() + "; it needs one element");
  return *static_cast<const int32_t*>(tensor.data);
}

AttentionKernel::AttentionKernel(const OrtKernelInfo* info)
    : Kernel(info),
      settings_(Settings::of(info)),
      name_(node_name(info)),
      logger_(get<const OrtLogger*>(api().KernelInfo_GetLogger, info)) {}

rapt_context AttentionKernel::context_of(const Run& run, Workspace& workspace) const {
  rapt_context context{};
  context.size = sizeof context;
  context.cudnn = settings_.cudnn;
  context.allocate = Workspace::allocate;
  context.allocator = &workspace;
  if (on_gpu()) {
    context.stream = run.stream();
  } else {
    context.parallel_for = run_on_session_threads;
    context.pool = run.context();
    context.threads = settings_.threads > 0 ? settings_.threads : rapt_num_threads();
  }
  return context;
}

void AttentionKernel::log(const char* kernel) const {
  const std::string message = "node '" + name_ + "' runs on rapt kernel " + kernel;
  const OrtLoggingLevel level =
      settings_.log_kernels ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO;
  check(api().Logger_LogMessage(logger_, level, message.c_str(), __FILE__, __LINE__, "rapt"));
}

}  // namespace rapt::ort
