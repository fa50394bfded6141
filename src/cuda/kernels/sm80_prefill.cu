// The mma.sync prefill's launch.
#include "cuda/backend.hpp"
#include "cuda/host/tensor_cores.hpp"
#include "cuda/kernels/sm80_prefill.cuh"

namespace rapt::cuda {
namespace {

template <class V>
struct Call {
  using Shape = sm80::Shape<V::kQkDim, V::kVDim, V::kGeneral>;
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, Shape::kRows, Shape::kKeys), workspace) {
    prepared.schedule(device, resident_blocks(device, Shape::kSharedBytes, 2));
  }

  void run(const core::Launch& launch) const {
    prepared.run(launch, [&] {
      launch_kernel<sm80::sm80_prefill<V::kElement, V::kGeneral, Shape>>(
          prepared.grid(sm80::kThreads, Shape::kSharedBytes), prepared.job, launch);
    });
  }
};

core::Verdict judge(const core::Problem& problem, const core::Device&) {
  return judge_for_tensor_cores(problem);
}

}  // namespace

const core::Kernel sm80_prefill{"sm80_prefill", core::DeviceKind::cuda,  is_sm80_or_later,
                                judge,          variant_workspace<Call>, launch_variant<Call>};

}  // namespace rapt::cuda
