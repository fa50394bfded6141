#pragma once

#include "core/kernel.hpp"
#include "core/ops/merge.hpp"

namespace rapt::cpu {

// There is at least one row.
void merge(const core::Merge& merge, const core::Launch& launch);

}  // namespace rapt::cpu
