#pragma once

#include "rapt/rapt.h"

namespace rapt::api {

inline constexpr size_t kMostParts = INT32_MAX;

// Validates the arguments of rapt_merge, and runs it.
void merge(const rapt_merge_args& args, const rapt_context* context);

}  // namespace rapt::api
