#include "stand_ins.hpp"

#include <cuda.h>
#include <cuda_runtime.h>

#include <map>

#include "core/kernel.hpp"
#include "cuda/cudnn/plan.hpp"

namespace rapt::chips {
namespace {

std::map<const void*, std::string>& kernel_names() {
  static std::map<const void*, std::string> names;
  return names;
}

}  // namespace

std::vector<RecordedLaunch>& launches() {
  static std::vector<RecordedLaunch> recorded;
  return recorded;
}

Faults& faults() {
  static Faults set;
  return set;
}

cuda::cudnn::Library& cudnn() {
  static cuda::cudnn::Library library;
  return library;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap sets these names
extern "C" {

// Its later arguments are of no use here.
void __wrap___cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}

cudaError_t __wrap_cudaSetDevice(int) { return cudaSuccess; }

// The driver has one function, which describes any tensor to TMA.
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  if (std::string_view(name) != "cuTensorMapEncodeTiled") return cudaErrorInsufficientDriver;
  *function = reinterpret_cast<void*>(+[] { return CUDA_SUCCESS; });
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void**) {
  if (faults().launch == launches().size()) return cudaErrorLaunchOutOfResources;
  launches().push_back({kernel_names().at(kernel), static_cast<int>(config->blockDim.x),
                        static_cast<int>(config->dynamicSmemBytes)});
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace rapt::chips

namespace rapt::cuda::cudnn {

const Library& library() { return chips::cudnn(); }

Plan::Plan(const PlanKey&) {
  if (chips::faults().plan_memory)
    throw core::Error(core::Fault::out_of_memory, "no memory for the plan");
}

void Plan::run(const Buffers&, void*) const {
  if (chips::faults().plan_run) throw core::Error(core::Fault::device, "the plan failed");
}

}  // namespace rapt::cuda::cudnn
