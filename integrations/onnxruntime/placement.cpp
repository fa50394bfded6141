#include "onnxruntime/placement.hpp"

#include <algorithm>

#include "onnxruntime/operators.hpp"
#include "rapt/rapt.h"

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

bool is_off(const OrtOpAttr* attribute) {
  size_t size = 0;
  int64_t integer = 0;
  char text[8];
  switch (get<OrtOpAttrType>(api().OpAttr_GetType, attribute)) {
    case ORT_OP_ATTR_INT:
      check(api().ReadOpAttr(attribute, ORT_OP_ATTR_INT, &integer, sizeof integer, &size));
      return integer == 0;
    case ORT_OP_ATTR_STRING:
      return succeeded(api().ReadOpAttr(attribute, ORT_OP_ATTR_STRING, text, sizeof text, &size)) &&
             std::string_view(text, size) == "NONE";
    default: return false;
  }
}

// What is known of a tensor before a run. An extent that is not known is negative.
struct Declared {
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::vector<int64_t> shape;

  explicit Declared(const OrtValueInfo* value) {
    const auto* info = get<const OrtTypeInfo*>(api().GetValueInfoTypeInfo, value);
    if (info == nullptr) return;
    const auto* tensor =
        get<const OrtTensorTypeAndShapeInfo*>(api().CastTypeInfoToTensorInfo, info);
    if (tensor == nullptr) return;
    type = get<ONNXTensorElementDataType>(api().GetTensorElementType, tensor);
    shape.resize(get<size_t>(api().GetDimensionsCount, tensor));
    check(api().GetDimensions(tensor, shape.data(), shape.size()));
  }
};

class Node {
 public:
  explicit Node(const OrtNode* node)
      : inputs_(list<OrtValueInfo>(node, api().Node_GetNumInputs, api().Node_GetInputs)),
        outputs_(list<OrtValueInfo>(node, api().Node_GetNumOutputs, api().Node_GetOutputs)),
        attributes_(list<OrtOpAttr>(node, api().Node_GetNumAttributes, api().Node_GetAttributes)) {}

  [[nodiscard]] std::string why_declined(const Operator& op) const {
    if (std::string reason = why_not_served(op, usage()); !reason.empty()) return reason;
    const auto query_type = Declared(inputs_[0]).type;
    if (element_bytes(query_type) == 0) return "its elements are not whole bytes";
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i] != nullptr && op.inputs[i] == TypeRule::like_query &&
          Declared(inputs_[i]).type != query_type)
        return "input " + std::to_string(i) + " is not of the query's type";
    }
    if (op.make != make_tensor_scatter && largest_known_head() > RAPT_MAX_HEAD_SIZE)
      return "its head size is over " + std::to_string(RAPT_MAX_HEAD_SIZE);
    return "";
  }

 private:
  [[nodiscard]] Usage usage() const {
    Usage usage{present_bits(inputs_), present_bits(outputs_), {}};
    for (const OrtOpAttr* attribute : attributes_) {
      if (!is_off(attribute))
        usage.attributes.emplace_back(get<const char*>(api().OpAttr_GetName, attribute));
    }
    return usage;
  }

  [[nodiscard]] int64_t integer(std::string_view name) const {
    int64_t value = 0;
    size_t size = 0;
    for (const OrtOpAttr* attribute : attributes_) {
      if (get<const char*>(api().OpAttr_GetName, attribute) == name)
        check(api().ReadOpAttr(attribute, ORT_OP_ATTR_INT, &value, sizeof value, &size));
    }
    return value;
  }

  // Both operators have the key and the value as inputs 1 and 2, unless those are packed into 0.
  [[nodiscard]] int64_t largest_known_head() const {
    const int64_t kv_heads = integer("kv_num_heads");
    const auto head = [&](size_t index, int64_t heads) -> int64_t {
      const Declared tensor(inputs_[index]);
      if (tensor.shape.size() == 4) return tensor.shape[3];
      return tensor.shape.size() == 3 && heads > 0 ? tensor.shape[2] / heads : 0;
    };
    if (inputs_[1] == nullptr || inputs_[2] == nullptr)
      return head(0, integer("num_heads") + 2 * kv_heads);
    return std::max(head(1, kv_heads), head(2, kv_heads));
  }

  Values inputs_;
  Values outputs_;
  std::vector<const OrtOpAttr*> attributes_;
};

}  // namespace

void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support, const OrtLogger* logger) {
  for (const OrtNode* node : list<OrtNode>(graph, api().Graph_GetNumNodes, api().Graph_GetNodes)) {
    if (!get<const OrtKernelDef*>(ep_api().EpGraphSupportInfo_LookUpKernel, support, node))
      continue;
    // A node that has a kernel but is not in the table is a copy, or was rewritten for rapt.
    const Operator* op = find_operator(get<const char*>(api().Node_GetDomain, node),
                                       get<const char*>(api().Node_GetOperatorType, node));
    const std::string reason = op == nullptr ? "" : Node(node).why_declined(*op);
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
