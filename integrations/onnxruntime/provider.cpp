#include "onnxruntime/provider.hpp"

#include "onnxruntime/gpu/runtime.hpp"
#include "onnxruntime/operators.hpp"
#include "onnxruntime/placement.hpp"

namespace rapt::ort {
namespace {

struct RegisteredKernel : OrtKernelImpl {
  explicit RegisteredKernel(std::unique_ptr<Kernel> made)
      : OrtKernelImpl{}, kernel(std::move(made)) {
    ort_version_supported = kApiVersion;
    Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
      return status_of(
          [&] { static_cast<RegisteredKernel*>(self)->kernel->compute(Run(context)); });
    };
    Release = [](OrtKernelImpl* self) noexcept { delete static_cast<RegisteredKernel*>(self); };
  }

  std::unique_ptr<Kernel> kernel;
};

OrtStatus* create_kernel(void* op, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
  return status_of([&] { *kernel = new RegisteredKernel(static_cast<Operator*>(op)->make(info)); });
}

void add_kernel(OrtKernelRegistry* registry, const Operator& op) {
  const OrtEpApi& ep = ep_api();
  const Owned<OrtKernelDefBuilder> owned(get<OrtKernelDefBuilder*>(ep.CreateKernelDefBuilder),
                                         ep.ReleaseKernelDefBuilder);
  OrtKernelDefBuilder* builder = owned.get();
  check(ep.KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
  check(ep.KernelDefBuilder_SetDomain(builder, op.domain));
  check(ep.KernelDefBuilder_SetOperatorType(builder, op.name));
  check(ep.KernelDefBuilder_SetSinceVersion(builder, op.first_version, op.last_version));
  if (op.host_input >= 0)
    check(ep.KernelDefBuilder_SetInputMemType(builder, op.host_input, OrtMemTypeCPUInput));
  if (op.host_output >= 0)
    check(ep.KernelDefBuilder_SetOutputMemType(builder, op.host_output, OrtMemTypeCPUOutput));
  if (const int first = 0; op.may_run_in_place)
    check(ep.KernelDefBuilder_AddInputOutputMutableAliases(builder, &first, &first, 1));
  const Owned<OrtKernelDef> definition(get<OrtKernelDef*>(ep.KernelDefBuilder_Build, builder),
                                       ep.ReleaseKernelDef);
  check(ep.KernelRegistry_AddKernel(registry, definition.get(), create_kernel,
                                    const_cast<Operator*>(&op)));
}

}  // namespace

Provider::Provider(rapt_device device, const OrtLogger* logger)
    : OrtEp{},
      device_(device),
      logger_(logger),
      kernels_(get<OrtKernelRegistry*>(ep_api().CreateKernelRegistry),
               ep_api().ReleaseKernelRegistry) {
  for (const Operator& op : operators()) {
    if (std::string_view(op.domain) != kDomain) add_kernel(kernels_.get(), op);
  }
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<Provider*>(self)->kernels_.get();
    return nullptr;
  };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return status_of([&] { claim_nodes(graph, support, static_cast<Provider*>(self)->logger_); });
  };
  if (device.kind == RAPT_CPU) return;

  for (const Operator& op : copy_operators()) add_kernel(kernels_.get(), op);
  // ONNX Runtime flushes the stream too, but there it only logs a fault of the GPU.
  OnRunEnd = [](OrtEp* self, const OrtRunOptions*, bool wait) noexcept {
    return status_of([&] {
      if (wait) gpu::synchronize(gpu::stream_of(static_cast<Provider*>(self)->device_.index));
    });
  };
}

}  // namespace rapt::ort
