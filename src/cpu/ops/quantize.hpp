// Converting whole tensors to and from 8 bits. Any extent may be 0.
#pragma once

#include "core/formats/scale_tiles.hpp"
#include "core/kernel.hpp"
#include "core/ops/quantize.hpp"

namespace rapt::cpu {

void convert(const core::Conversion& conversion, const core::Launch& launch);
void move_tiled_scales(const core::ScaleTiles& tiles, const core::Launch& launch);

}  // namespace rapt::cpu
