#pragma once

#include "core/kernel.hpp"
#include "core/ops/merge.hpp"

namespace rapt::cpu {

// There is at least one row.
void merge(const core::Merge& merge, const core::Launch& launch);

// The same into `out`, which stands in for the merge's own.
void merge_and_quantize(const core::Merge& merge, const core::Operand& out,
                        const core::Launch& launch);

}  // namespace rapt::cpu
