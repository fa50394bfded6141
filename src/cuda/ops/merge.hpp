#pragma once

#include "core/kernel.hpp"
#include "core/ops/merge.hpp"

namespace rapt::cuda {

// Up to this many parts are described in the kernel's arguments, and more in the workspace.
inline constexpr size_t kInlineParts = 16;

constexpr size_t merge_workspace_bytes(size_t parts) {
  return parts > kInlineParts ? parts * sizeof(core::Partial) : 0;
}

// There is at least one row. The list of parts is in host memory.
void merge(const core::Merge& merge, const core::Launch& launch);

// The same into `out`, which stands in for the merge's own.
void merge_and_quantize(const core::Merge& merge, const core::Operand& out,
                        const core::Launch& launch);

}  // namespace rapt::cuda
