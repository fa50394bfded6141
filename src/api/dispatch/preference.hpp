// Whether the caller wants the cuDNN kernel first, or never.
#pragma once

#include "core/kernel.hpp"

namespace rapt::api {

enum class CudnnPreference : uint8_t { none, prefer, forbid };

// From a context's `cudnn` field, or where that is the default and the device a GPU, RAPT_CUDNN.
CudnnPreference cudnn_preference(int64_t field, const core::Device& device);

}  // namespace rapt::api
