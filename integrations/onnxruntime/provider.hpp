// RaptExecutionProvider in one session.
#pragma once

#include "onnxruntime/api.hpp"
#include "rapt/rapt.h"

namespace rapt::ort {

class Provider : public OrtEp {
 public:
  Provider(rapt_device device, const OrtLogger* logger);

 private:
  rapt_device device_;
  const OrtLogger* logger_;
  Owned<OrtKernelRegistry> kernels_;
};

}  // namespace rapt::ort
