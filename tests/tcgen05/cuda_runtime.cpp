// Stands in for the CUDA runtime: one small SM100, whose memory is the host's, and whose kernels
// are interpreted from the PTX that nvcc has embedded.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>

#include "cuda/backend.hpp"
#include "cuda/runtime/prepared_job.hpp"
#include "tcgen05/interpreter/library.hpp"
#include "tcgen05/interpreter/tensor_map.hpp"

namespace rapt::cuda {

extern const core::Implementation sm100_prefill_kernel;

std::vector<core::Kernel> kernels() {
  return {{sm100_prefill_kernel, "sm100_prefill", core::DeviceKind::cuda,
           [](const core::Device&) { return true; }}};
}

void launch_mask_scan(const Job&, const SummaryShape&, const core::Launch&) {
  throw core::Error(core::Fault::unsupported, "the scan of masks is not built for the model");
}

}  // namespace rapt::cuda

namespace {

constexpr int kSharedBytes = 228 * 1024, kSharedBytesUnasked = 48 * 1024;

struct Function {
  const char *ptx, *name;
  int most_shared_bytes = kSharedBytesUnasked;
};

std::map<const void*, Function>& functions() {
  static std::map<const void*, Function> known;
  return known;
}

std::string last_fault;

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                      CUtensorMapFloatOOBfill fill) {
  bool is_known =
      type <= CU_TENSOR_MAP_DATA_TYPE_UINT32 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
      swizzle <= CU_TENSOR_MAP_SWIZZLE_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  for (cuuint32_t axis = 0; axis < rank; ++axis) is_known &= steps[axis] == 1;
  const uint32_t span = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16U << swizzle;
  return is_known && interpreter::tcgen05_encode_tensor_map(map, data, 1U << type, rank, sizes,
                                                            strides, box, span)
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's code calls these names
extern "C" {

// The handle is the PTX, which is not compressed.
void** __cudaRegisterFatBinary(void* wrapper) {
  const char* binary = static_cast<const char* const*>(wrapper)[1];
  uint64_t bytes = 0;
  std::memcpy(&bytes, binary + 8, sizeof bytes);
  const char* ptx = binary + std::string_view(binary, bytes).find(".version");
  return reinterpret_cast<void**>(const_cast<char*>(ptx));
}

// Its later arguments are of no use here.
void __cudaRegisterFunction(void** ptx, const char* kernel, char*, const char* name) {
  functions()[kernel] = {reinterpret_cast<const char*>(ptx), name};
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

// So few multiprocessors give each block many work tiles.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  const char* multiprocessors = std::getenv("RAPT_MODEL_MULTIPROCESSORS");
  const std::map<cudaDeviceAttr, int> known{
      {cudaDevAttrComputeCapabilityMajor, 10},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, multiprocessors != nullptr ? std::stoi(multiprocessors) : 3},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kSharedBytes},
      {cudaDevAttrL2CacheSize, 1 << 26}};
  *value = known.at(which);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *function = std::strcmp(name, "cuTensorMapEncodeTiled") == 0
                  ? reinterpret_cast<void*>(encode_tiled)
                  : nullptr;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {};
  attributes->maxDynamicSharedSizeBytes = functions().at(kernel).most_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  if (which == cudaFuncAttributeMaxDynamicSharedMemorySize)
    functions().at(kernel).most_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  const Function& function = functions().at(kernel);
  if (config->numAttrs != 0 ||
      config->dynamicSmemBytes > static_cast<size_t>(function.most_shared_bytes))
    last_fault = "it has clusters, or more shared memory than was asked for";
  else
    last_fault = tcgen05_run(function.ptx, function.name, config->gridDim.x, config->blockDim.x,
                             config->dynamicSmemBytes, arguments);
  if (last_fault.empty()) return cudaSuccess;
  if (std::strstr(function.ptx, "tcgen05.") == nullptr)
    last_fault.append(", in ").append(function.name);
  return cudaErrorLaunchFailure;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return last_fault.c_str(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
