#include "onnxruntime/placement.hpp"

#include <algorithm>

#include "onnxruntime/usage.hpp"

namespace rapt::ort {
namespace {

using Values = std::vector<const OrtValueInfo*>;

template <class Entry, class Owner, class Count, class Fill>
std::vector<const Entry*> list(const Owner* owner, Count count, Fill fill) {
  std::vector<const Entry*> entries(get<size_t>(count, owner));
  check(fill(owner, entries.data(), entries.size()));
  return entries;
}

uint64_t present_bits(const Values& values) {
  uint64_t bits = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != nullptr) bits |= uint64_t{1} << std::min<size_t>(i, 63);
  }
  return bits;
}

std::string describe(const OrtOpAttr* attribute) {
  std::string name = get<const char*>(api().OpAttr_GetName, attribute);
  size_t size = 0;
  int64_t integer = 0;
  char text[32];
  switch (get<OrtOpAttrType>(api().OpAttr_GetType, attribute)) {
    case ORT_OP_ATTR_INT:
      check(api().ReadOpAttr(attribute, ORT_OP_ATTR_INT, &integer, sizeof integer, &size));
      return name + '=' + std::to_string(integer);
    case ORT_OP_ATTR_STRING:
      if (!succeeded(api().ReadOpAttr(attribute, ORT_OP_ATTR_STRING, text, sizeof text, &size)))
        return name;
      return name + '=' + std::string(text, size);
    default: return name;
  }
}

Declared declared(const OrtValueInfo* value) {
  if (value == nullptr) return {};
  const auto* info = get<const OrtTypeInfo*>(api().GetValueInfoTypeInfo, value);
  const auto* tensor =
      info == nullptr ? nullptr
                      : get<const OrtTensorTypeAndShapeInfo*>(api().CastTypeInfoToTensorInfo, info);
  if (tensor == nullptr) return {.present = 1};
  std::vector<int64_t> shape(get<size_t>(api().GetDimensionsCount, tensor));
  check(api().GetDimensions(tensor, shape.data(), shape.size()));
  return {1, get<ONNXTensorElementDataType>(api().GetTensorElementType, tensor), std::ssize(shape),
          shape.empty() ? 0 : shape.back()};
}

Usage usage_of(const OrtNode* node) {
  Usage usage;
  for (const OrtValueInfo* input :
       list<OrtValueInfo>(node, api().Node_GetNumInputs, api().Node_GetInputs))
    usage.inputs.push_back(declared(input));
  usage.outputs =
      present_bits(list<OrtValueInfo>(node, api().Node_GetNumOutputs, api().Node_GetOutputs));
  for (const OrtOpAttr* attribute :
       list<OrtOpAttr>(node, api().Node_GetNumAttributes, api().Node_GetAttributes))
    usage.attributes.push_back(describe(attribute));
  return usage;
}

}  // namespace

void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support, const OrtLogger* logger) {
  for (const OrtNode* node : list<OrtNode>(graph, api().Graph_GetNumNodes, api().Graph_GetNodes)) {
    if (!get<const OrtKernelDef*>(ep_api().EpGraphSupportInfo_LookUpKernel, support, node))
      continue;
    // A node that has a kernel but is not in the table is a copy.
    const Operator* op = find_operator(get<const char*>(api().Node_GetDomain, node),
                                       get<const char*>(api().Node_GetOperatorType, node));
    const std::string reason = op == nullptr ? "" : why_not_served(*op, usage_of(node));
    if (reason.empty()) {
      check(ep_api().EpGraphSupportInfo_AddSingleNode(support, node));
      continue;
    }
    const std::string message = std::string("rapt leaves node '") +
                                get<const char*>(api().Node_GetName, node) +
                                "' to ONNX Runtime: " + reason;
    check(api().Logger_LogMessage(logger, ORT_LOGGING_LEVEL_INFO, message.c_str(), __FILE__,
                                  __LINE__, "rapt"));
  }
}

}  // namespace rapt::ort
