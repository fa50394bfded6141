// Which problems the block-scaled prefill takes, and its launch.
#include "cuda/backend.hpp"
#include "cuda/runtime/devices.hpp"
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm120/prefill/kernel.cuh"

namespace rapt::cuda {
namespace {

using core::Scaling;

// Whether every 32 keys from a multiple of 32 share their scales of V.
bool has_whole_value_blocks(const core::Problem& problem) {
  const core::Storage storage = problem.keys.storage;
  return problem.v.scaling == Scaling::blocks_of_tokens &&
         (storage == core::Storage::dense ||
          (storage == core::Storage::paged && problem.pages.page_size % core::kScaleBlock == 0));
}

struct Shapes {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    constexpr auto kE4m3 = core::Element::e4m3;
    const bool all_e4m3 =
        problem.q.element == kE4m3 && problem.k.element == kE4m3 && problem.v.element == kE4m3;
    const auto visit_shape = [&]<class V>(V) {
      return visit(sm120::Shape<V::kQkDim, V::kVDim, V::kGeneral>{});
    };
    return all_e4m3 && problem.plain_scores() && has_whole_value_blocks(problem)
               ? with_head_size<sm120::kHalf, false, Inputs::widened>(problem, visit_shape)
               : with_head_size<sm120::kHalf, true, Inputs::widened>(problem, visit_shape);
  }
};

template <class Shape>
struct Call {
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, sm120::kRows, Shape::kKeys), workspace) {
    prepared.schedule(device, device.multiprocessors);
  }

  void run(const core::Launch& launch) const {
    prepared.run(launch, [&] {
      launch_kernel<sm120::sm120_prefill<Shape>>(
          prepared.grid(sm120::kThreads, sizeof(typename Shape::Shared)), prepared.job, launch);
    });
  }
};

core::Support can_implement(const core::Problem& problem, const core::Device&) {
  using core::Support;
  for (const core::Operand* operand : {&problem.q, &problem.k, &problem.v}) {
    if (operand->scaling != Scaling::blocks_of_dims &&
        operand->scaling != Scaling::blocks_of_tokens)
      return Support::cannot("it needs q, k and v in MXFP8");
  }
  const Support support = tensor_cores_can_implement(problem);
  if (support.fit == Support::Fit::cannot) return support;
  return Support::defers("it has not run on an SM120 chip, so it runs only when it is forced");
}

}  // namespace

const core::Kernel sm120_prefill{
    "sm120_prefill", core::DeviceKind::cuda,          has_block_scaled_code,
    can_implement,   variant_workspace<Call, Shapes>, launch_variant<Call, Shapes>};

}  // namespace rapt::cuda
