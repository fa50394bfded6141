#pragma once

#include "core/kernel.hpp"
#include "core/ops/quantize_results.hpp"

namespace rapt::cpu {

// core::quantize_row for a row that starts at `wide`, compiled once for all instruction sets.
void quantize_row(const core::View& wide, const core::Operand& out, core::RowPlace place,
                  int32_t dim);

void quantize_results(const core::QuantizeResults& step, const core::Launch& launch);

}  // namespace rapt::cpu
