// Which of a graph's nodes the provider takes.
#pragma once

#include "onnxruntime/api.hpp"

namespace rapt::ort {

// Logs the reason for each attention node that it leaves to ONNX Runtime.
void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support, const OrtLogger* logger);

}  // namespace rapt::ort
