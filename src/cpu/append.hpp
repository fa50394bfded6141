#pragma once

#include "core/append.hpp"
#include "core/kernel.hpp"

namespace rapt::cpu {

// There is at least one sequence, head and new row.
void append(const core::Append& append, const core::Launch& launch);

}  // namespace rapt::cpu
