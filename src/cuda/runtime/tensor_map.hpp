// Describing tensors to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace rapt::cuda {

struct MapExtents {
  int64_t dim;
  int64_t heads;
  int64_t tokens;
  int64_t outer;
};

// Whether TMA can step through a view whose rows are aligned.
bool has_mappable_strides(const core::View& view);

// For elements of 1 or 2 bytes. Boxes of `span` bytes by `box_heads` by `box_tokens`, swizzled.
// What lies outside reads as zero.
CUtensorMap make_tensor_map(const core::View& view, const MapExtents& extents, int box_heads,
                            int box_tokens, int span = 128);

}  // namespace rapt::cuda
