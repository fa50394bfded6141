// Which GPUs this build has chip-specific code for.
#pragma once

#include "core/kernel.hpp"

namespace rapt::cuda {

// The block-scaled instruction, or on Hopper its twin.
bool has_block_scaled_code(const core::Device& device);

}  // namespace rapt::cuda
