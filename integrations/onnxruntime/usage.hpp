// Whether the plugin serves a node. The provider and rapt.ort.rewrite both ask here.
#pragma once

#include "onnxruntime/operators.hpp"

namespace rapt::ort {

// What is known of an input before a run. rapt/ort/_graph/served.py has the same fields.
struct Declared {
  int32_t present = 0;
  int32_t type = 0;  // an ONNXTensorElementDataType
  int64_t rank = 0;
  int64_t last_extent = 0;  // below 1 if it is not known
};

struct Usage {
  std::vector<Declared> inputs;
  uint64_t outputs = 0;  // bit i stands for output i
  // Each as "name=value". One that is neither an integer nor a string is only its name.
  std::vector<std::string> attributes;
};

// Empty if the plugin serves all of it.
std::string why_not_served(const Operator& op, const Usage& usage);

}  // namespace rapt::ort
