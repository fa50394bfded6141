#pragma once

#include "core/kernel.hpp"
#include "core/ops/cache_step.hpp"

namespace rapt::cpu {

// There is at least one sequence, head and new row.
void append(const core::Append& append, const core::Launch& launch);
void step_cache(const core::CacheStep& step, const core::Launch& launch);

}  // namespace rapt::cpu
