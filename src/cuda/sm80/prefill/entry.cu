// The mma.sync prefill's table entry, and its 16-bit kernels.
#include "cuda/backend.hpp"
#include "cuda/sm80/prefill/launch.cuh"

namespace rapt::cuda {
namespace {

core::Support can_implement(const core::Problem& problem, const core::Device&) {
  return tensor_cores_can_implement(problem);
}

}  // namespace

const core::Kernel sm80_prefill = kernel_with<by_input_width<sm80::Call, sm80::for_8_bit_inputs>>(
    "sm80_prefill", is_sm80_or_later, can_implement);

}  // namespace rapt::cuda
