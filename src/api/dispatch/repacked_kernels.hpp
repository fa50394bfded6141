// The rows "repack+<kernel>", each of which runs a tuned GPU kernel on repacked operands.
#pragma once

#include <span>

#include "core/kernel.hpp"

namespace rapt::api {

std::span<const core::Kernel> repacked_kernels();

// The row that is faster than `in_place`, which dispatch has chosen for the problem; or null.
const core::Kernel* faster_repacked_kernel(const core::Problem& problem, const core::Device& device,
                                           const core::Kernel& in_place);

}  // namespace rapt::api
