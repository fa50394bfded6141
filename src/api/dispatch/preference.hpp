// The kernels that the caller wants tried first, or never.
#pragma once

#include <vector>

#include "core/kernel.hpp"

namespace rapt::api {

struct Preference {
  std::vector<const core::Kernel*> first = {};
  const core::Kernel* forbidden = nullptr;
};

// From RAPT_PREFER, and from a context's `cudnn` field or, where that is the default, RAPT_CUDNN.
Preference read_preference(int64_t cudnn_field, const core::Device& device);

}  // namespace rapt::api
