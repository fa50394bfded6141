#include "cpu/backend.hpp"

namespace rapt::cpu {

std::span<const core::Kernel> kernels() { return {}; }

}  // namespace rapt::cpu
