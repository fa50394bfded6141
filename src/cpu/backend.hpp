// What the rest of the library sees of the CPU code.
#pragma once

#include <span>

#include "core/kernel.hpp"

namespace rapt::cpu {

// Fastest first. The last one takes every problem on every machine.
std::span<const core::Kernel> kernels();

// The threads that a call uses, the caller included, unless the host lends its own. The default is
// RAPT_NUM_THREADS, or else the CPUs that affinity and the cgroup quota allow.
int num_threads();

// 0 restores the default. Throws for a negative count.
void set_num_threads(int count);

}  // namespace rapt::cpu
