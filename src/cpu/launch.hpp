// Running one call on one set of routines.
#pragma once

#include "core/kernel.hpp"
#include "cpu/schedule/plan.hpp"

namespace rapt::cpu {

// Throws, before writing anything, if there is no memory.
void launch(const core::Problem& problem, const Routines& routines, Phase phase,
            const core::HostThreads& host);

}  // namespace rapt::cpu
