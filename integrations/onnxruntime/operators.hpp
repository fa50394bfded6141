// The operators that the plugin serves. Both ways of registering them read this one table.
#pragma once

#include <string_view>
#include <vector>

#include "onnxruntime/kernel.hpp"

namespace rapt::ort {

// The type of an input or output. Each is one of the four float types, unless it is named here.
enum class TypeRule : uint8_t { like_query, like_value, any, int32, int64, not_served };

using MakeKernel = std::unique_ptr<Kernel> (*)(const OrtKernelInfo*);

struct Operator {
  const char* domain;
  const char* name;
  int first_version;
  int last_version;
  MakeKernel make;
  std::vector<TypeRule> inputs{};
  std::vector<TypeRule> outputs{};
  std::vector<std::string_view> attributes{};  // any other must be off
  int host_input = -1;
  int host_output = -1;
  bool may_run_in_place = false;  // the first output may take the first input's memory
};

const std::vector<Operator>& operators();
// The copies that ONNX Runtime puts between a GPU's nodes and the CPU's.
const std::vector<Operator>& copy_operators();

const Operator* find_operator(std::string_view domain, std::string_view name);

// What a node uses. Bit i stands for input or output i.
struct Usage {
  uint64_t inputs = 0;
  uint64_t outputs = 0;
  std::vector<std::string_view> attributes;  // those that are neither 0 nor "NONE"
};

// Empty if the plugin serves all of it.
std::string why_not_served(const Operator& op, const Usage& usage);

std::unique_ptr<Kernel> make_attention(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_group_query_attention(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_tensor_scatter(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_copy(const OrtKernelInfo* info);

}  // namespace rapt::ort
