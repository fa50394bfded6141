// The aligned copy of a mask, whose own rows a prefill would read an element at a time.
#pragma once

#include "core/kernel.hpp"

namespace rapt::cuda::repack {

// What a call can reach of its mask. A broadcast axis has extent 1.
struct MaskShape {
  int64_t sequences;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t row_bytes;  // in the copy

  explicit MaskShape(const core::Problem& problem);

  [[nodiscard]] int64_t rows() const { return sequences * heads * queries; }
  [[nodiscard]] int64_t bytes() const { return rows() * row_bytes; }
};

// Whether `kernel` saves more by a copy of the mask than that takes.
bool gains_by_mask_copy(const core::Problem& problem, const core::Device& device,
                        const core::Kernel& kernel);

// The problem's mask, as a copy at `memory` holds it.
core::Mask mask_copy_at(void* memory, const core::Problem& problem);

void launch_mask_copy(const core::Problem& problem, void* memory, const core::Launch& launch);

}  // namespace rapt::cuda::repack
