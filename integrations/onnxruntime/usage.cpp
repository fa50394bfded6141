#include "onnxruntime/usage.hpp"

#include <algorithm>
#include <charconv>

namespace rapt::ort {
namespace {

int64_t integer(const Usage& usage, const std::string& name) {
  int64_t value = 0;
  for (const std::string& attribute : usage.attributes) {
    if (attribute.starts_with(name + '='))
      std::from_chars(attribute.data() + name.size() + 1, attribute.data() + attribute.size(),
                      value);
  }
  return std::clamp<int64_t>(value, 0, INT32_MAX);
}

// The query and the value are inputs 0 and 2, unless all is packed into the query.
int64_t largest_known_head(const Operator& op, const Usage& usage) {
  const int64_t heads = std::max(integer(usage, "num_heads"), integer(usage, "q_num_heads"));
  const int64_t kv_heads =
      integer(usage, "kv_num_heads") > 0 ? integer(usage, "kv_num_heads") : heads;
  const auto has = [&](size_t index) {
    return index < usage.inputs.size() && usage.inputs[index].present != 0;
  };
  const auto head = [&](size_t index, int64_t count) -> int64_t {
    if (!has(index)) return 0;
    const Declared& tensor = usage.inputs[index];
    return tensor.rank >= 4 ? tensor.last_extent : count > 0 ? tensor.last_extent / count : 0;
  };
  if (op.make == make_projected_attention || !has(1)) return head(0, heads + 2 * kv_heads);
  return std::max(head(0, heads), head(2, kv_heads));
}

std::string why_not_its_inputs(const Operator& op, const Usage& usage) {
  const int32_t query = usage.inputs.empty() ? 0 : usage.inputs[0].type;
  if (query != 0 && element_bytes(static_cast<ONNXTensorElementDataType>(query)) == 0)
    return "its elements are not whole bytes";
  for (size_t i = 0; i < usage.inputs.size(); ++i) {
    const Declared& input = usage.inputs[i];
    if (input.present == 0) continue;
    if (i >= op.inputs.size()) return "it has input " + std::to_string(i);
    if (op.inputs[i] == TypeRule::like_query && query != 0 && input.type != 0 &&
        input.type != query)
      return "input " + std::to_string(i) + " is not of the query's type";
  }
  if (op.make != make_tensor_scatter && largest_known_head(op, usage) > RAPT_MAX_HEAD_SIZE)
    return "its head size is over " + std::to_string(RAPT_MAX_HEAD_SIZE);
  return "";
}

}  // namespace

std::string why_not_served(const Operator& op, const Usage& usage) {
  if (std::string reason = why_not_its_inputs(op, usage); !reason.empty()) return reason;
  for (size_t i = op.outputs.size(); i < 64; ++i) {
    if ((usage.outputs >> i & 1) != 0) return "it has output " + std::to_string(i);
  }
  for (const std::string& attribute : usage.attributes) {
    const std::string name = attribute.substr(0, attribute.find('='));
    const auto allows = [&](std::string_view known) { return known == name || known == attribute; };
    const bool off =
        attribute == name + "=0" || attribute == name + "=NONE" || attribute == name + '=';
    if (!off && std::ranges::none_of(op.attributes, allows)) return "it sets " + attribute;
  }
  return "";
}

// For Python. The text lasts until this thread's next call.
extern "C" RAPT_API const char* RaptWhyNotServed(const char* domain, const char* name,
                                                 const Declared* inputs, size_t input_count,
                                                 uint64_t outputs, const char* const* attributes,
                                                 size_t attribute_count) {
  const Operator* op = find_operator(domain, name);
  if (op == nullptr) return "rapt does not have this operator";
  thread_local std::string reason;
  reason = why_not_served(
      *op, {{inputs, inputs + input_count}, outputs, {attributes, attributes + attribute_count}});
  return reason.c_str();
}

}  // namespace rapt::ort
