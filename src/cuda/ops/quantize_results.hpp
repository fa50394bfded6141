#pragma once

#include "core/kernel.hpp"
#include "core/ops/quantize_results.hpp"

namespace rapt::cuda {

// There is at least one row.
void quantize_results(const core::QuantizeResults& step, const core::Launch& launch);

}  // namespace rapt::cuda
