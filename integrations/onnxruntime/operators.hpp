// The operators that the plugin serves. Both ways of registering them read this one table.
#pragma once

#include <string_view>
#include <vector>

#include "onnxruntime/kernel.hpp"

namespace rapt::ort {

// The type of an input or output. Each is one of the four float types, unless it is named here.
// A cache is like the query, or quantised.
enum class TypeRule : uint8_t { like_query, like_value, like_cache, any, float32, int32, int64 };

using MakeKernel = std::unique_ptr<Kernel> (*)(const OrtKernelInfo*);

// Of the custom operators. It has each of the operators under its own name.
inline constexpr const char* kDomain = "ai.rapt";

struct Operator {
  const char* domain;
  const char* name;
  int first_version;
  int last_version;
  MakeKernel make;
  std::vector<TypeRule> inputs{};
  std::vector<TypeRule> outputs{};
  // Any other must be off. "name=value" allows that value alone.
  std::vector<std::string_view> attributes{};
  int host_input = -1;
  int host_output = -1;
  bool may_run_in_place = false;  // the first output may take the first input's memory
};

const std::vector<Operator>& operators();
// The copies that ONNX Runtime puts between a GPU's nodes and the CPU's.
const std::vector<Operator>& copy_operators();

const Operator* find_operator(std::string_view domain, std::string_view name);

std::unique_ptr<Kernel> make_attention(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_group_query_attention(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_multi_head_attention(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_paged_attention(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_projected_attention(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_scaled_dot_product(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_tensor_scatter(const OrtKernelInfo* info);
std::unique_ptr<Kernel> make_copy(const OrtKernelInfo* info);

}  // namespace rapt::ort
