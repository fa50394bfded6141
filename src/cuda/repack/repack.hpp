// Repacking: a pass copies awkward operands into the workspace, and a kernel runs on the copies.
// Plain C++. See docs/kernels/repack.md.
#pragma once

#include "core/kernel.hpp"

namespace rapt::cuda::repack {

// The tuned kernel that dispatch gives a problem as it is, or null if there is none.
using Choose = const core::Kernel* (*)(const core::Problem&, const core::Device&);

// A problem, and the kernel that is to run on its copies.
struct Route {
  const core::Problem& problem;
  const core::Device& device;
  const core::Kernel& kernel;
  Choose choose;
};

// The kernel that is faster after repacking than `in_place` is without it, or null.
const core::Kernel* faster_kernel(const core::Problem& problem, const core::Device& device,
                                  const core::Kernel& in_place, Choose choose);

// These three are a core::Implementation's.
core::Support can_implement(const Route& route);
size_t workspace_bytes(const Route& route);
void launch(const Route& route, const core::Launch& launch);

}  // namespace rapt::cuda::repack
