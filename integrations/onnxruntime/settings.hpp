// The provider options.
#pragma once

#include "onnxruntime/api.hpp"
#include "rapt/rapt.h"

namespace rapt::ort {

struct Settings {
  int64_t cudnn = RAPT_CUDNN_DEFAULT;
  std::string kernel;
  int32_t threads = 0;  // in the session's pool, which ONNX Runtime does not tell a plugin
  bool log_kernels = false;

  // They come from the session's configuration, so they also reach a node of another provider.
  static Settings of(const OrtKernelInfo* info);
};

}  // namespace rapt::ort
