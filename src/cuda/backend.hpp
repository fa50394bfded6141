// What the rest of the library sees of the CUDA code. Plain C++: it needs no CUDA header.
#pragma once

#include <vector>

#include "core/kernel.hpp"

namespace rapt::cuda {

// The GPU's part of the kernel table, which CMake writes from the calls of rapt_add_kernel.
std::vector<core::Kernel> kernels();

// 0 where there is no driver or no GPU.
int device_count();

// As the caller's context has it. Throws where there is no such GPU, or this build has no code for
// it.
core::Device describe_device(int index);

// Waits for the stream, then copies. Only RAPT_CHECK=1 does this.
void copy_to_host(void* to, const void* from, size_t bytes, const core::Launch& launch);

}  // namespace rapt::cuda
