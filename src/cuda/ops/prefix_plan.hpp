#pragma once

#include "core/kernel.hpp"
#include "core/ops/prefix_plan.hpp"

namespace rapt::cuda {

void plan_prefix(const core::PrefixPlan& plan, const core::Launch& launch);

}  // namespace rapt::cuda
