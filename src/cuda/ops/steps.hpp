// The small steps that ONNX's operators take around attention. Each is given some work to do.
#pragma once

#include "core/kernel.hpp"
#include "core/ops/copy.hpp"
#include "core/ops/item_step.hpp"
#include "core/ops/score_matrix.hpp"

namespace rapt::cuda {

void copy(const core::Copies& copies, const core::Launch& launch);
void rotate_and_append(const core::RotaryAppend& step, const core::Launch& launch);
void append_to_pages(const core::PagedAppend& step, const core::Launch& launch);
void run_items(const core::ItemStep& step, const core::Launch& launch);
void store_scores(const core::ScoreMatrix& matrix, const core::Launch& launch);

}  // namespace rapt::cuda
