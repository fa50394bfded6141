// Describing tensors to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "core/kernel.hpp"
#include "core/sequence.hpp"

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

// Whether a kernel can count the problem's rows and tokens in 32 bits, as TMA's coordinates are.
core::Support has_32_bit_coordinates(const core::Problem& problem);

int64_t outer_extent(const core::Problem& problem, const core::Tokens& tokens);

// How many of a tile's keys one TMA copy takes. It is 0 where TMA cannot load the keys.
int32_t keys_in_box(const core::Problem& problem, int32_t tile_keys);

// For k or v, whose head size is `dim`.
CUtensorMap make_key_map(const core::Problem& problem, const core::View& view, int32_t dim,
                         int box_keys, int span = 128);

// TMA cannot leave rows out, except past the tensor. But 0 times a stray NaN in V is NaN, and a
// page out of reach must not be read.
template <int Keys>
RAPT_SHARED bool is_whole_tile(const core::Tokens& keys, const core::Sequence& sequence, int tile) {
  const bool ends_with_tensor =
      keys.storage == core::Storage::dense && sequence.keys.end == keys.capacity;
  return tile * Keys >= sequence.keys.begin &&
         (sequence.keys.end - tile * Keys >= Keys || ends_with_tensor);
}

}  // namespace rapt::cuda
