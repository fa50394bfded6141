// The library's entry as custom operators: the same kernels in the domain "ai.rapt". There they
// need no schema from ONNX Runtime, and can run inside its CUDA provider.
#include <algorithm>
#include <deque>

#include "onnxruntime/operators.hpp"

namespace rapt::ort {
namespace {

using Type = ONNXTensorElementDataType;

constexpr const char* kProviders[] = {kProviderName, "CUDAExecutionProvider",
                                      "CPUExecutionProvider"};

// ONNX Runtime cannot tie a custom operator's types together, so each pair has its own.
class CustomOperator : public OrtCustomOp {
 public:
  CustomOperator(const Operator& op, const char* provider, Type query, Type value)
      : OrtCustomOp{}, op_(op), provider_(provider), query_(query), value_(value) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* self) { return of(self).op_.name; };
    GetExecutionProviderType = [](const OrtCustomOp* self) { return of(self).provider_; };
    GetInputTypeCount = [](const OrtCustomOp* self) { return of(self).op_.inputs.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return of(self).op_.outputs.size(); };
    GetInputType = [](const OrtCustomOp* self, size_t index) {
      return of(self).type(of(self).op_.inputs[index]);
    };
    GetOutputType = [](const OrtCustomOp* self, size_t index) {
      return of(self).type(of(self).op_.outputs[index]);
    };
    // The kernels themselves say which ones they miss.
    GetInputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_OPTIONAL; };
    GetOutputCharacteristic = GetInputCharacteristic;
    GetInputMemoryType = [](const OrtCustomOp* self, size_t index) {
      const bool on_host = static_cast<int>(index) == of(self).op_.host_input;
      return on_host ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
    CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi*, const OrtKernelInfo* info,
                        void** kernel) {
      return status_of([&] { *kernel = of(self).op_.make(info).release(); });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return status_of([&] { static_cast<Kernel*>(kernel)->compute(Run(context)); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  static const CustomOperator& of(const OrtCustomOp* self) {
    return *static_cast<const CustomOperator*>(self);
  }

  [[nodiscard]] Type type(TypeRule rule) const {
    switch (rule) {
      case TypeRule::like_query: return query_;
      case TypeRule::like_value:
      case TypeRule::like_cache: return value_;
      case TypeRule::float32: return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
      case TypeRule::int32: return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
      case TypeRule::int64: return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
      default: return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    }
  }

  const Operator& op_;
  const char* provider_;
  Type query_;
  Type value_;
};

std::span<const Type> types_of(const Operator& op, TypeRule rule) {
  static constexpr Type kFloats[] = {
      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE};
  const bool used = std::ranges::find(op.inputs, rule) != op.inputs.end();
  return std::span(kFloats).first(used ? std::size(kFloats) : 1);
}

// Where a node has no cache, ONNX Runtime gives its presents the first of these.
std::vector<Type> value_types(const Operator& op, Type query) {
  if (std::ranges::find(op.inputs, TypeRule::like_cache) != op.inputs.end())
    return {query, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN};
  const std::span<const Type> floats = types_of(op, TypeRule::like_value);
  return {floats.begin(), floats.end()};
}

// Sessions point into this, and some are destroyed only after static objects are.
struct Domain {
  std::deque<CustomOperator> members;
  OrtCustomOpDomain* handle = get<OrtCustomOpDomain*>(api().CreateCustomOpDomain, kDomain);

  Domain() {
    for (const Operator& op : operators()) {
      for (const Type query : types_of(op, TypeRule::like_query)) {
        for (const Type value : value_types(op, query)) {
          for (const char* provider : kProviders)
            check(api().CustomOpDomain_Add(handle,
                                           &members.emplace_back(op, provider, query, value)));
        }
      }
    }
  }
};

}  // namespace

extern "C" RAPT_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                 const OrtApiBase* base) {
  if (OrtStatus* status = connect(*base)) return status;
  return status_of([&] {
    static const Domain* const domain = new Domain;
    check(api().AddCustomOpDomain(options, domain->handle));
  });
}

}  // namespace rapt::ort
