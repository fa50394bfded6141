// The Hopper prefill's kernels for 8-bit inputs.
#include "cuda/sm90/prefill/launch.cuh"

namespace rapt::cuda::sm90 {
namespace {

using core::Element;

InputPath path_for(const core::Problem& problem) {
  if (problem.q.element != Element::e4m3 || problem.k.element != Element::e4m3 ||
      problem.q.scaling != core::Scaling::per_head || problem.k.scaling != core::Scaling::per_head)
    return InputPath::dequantized;
  // With an FP8 QK, a row's neighbours have a say in its arithmetic.
  if (problem.batch_invariant) return InputPath::dequantized;
  return problem.v.scaling == core::Scaling::per_head && has_float32_scales(problem)
             ? InputPath::fp8_qk
             : InputPath::dequantized;
}

struct Configs {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const InputPath path = path_for(problem);
    if (path == InputPath::fp8_qk)
      return with_path<Element::f16, InputPath::fp8_qk>(problem, visit);
    return dequantization_for(problem).element == Element::bf16
               ? with_path<Element::bf16, InputPath::dequantized>(problem, visit)
               : with_path<Element::f16, InputPath::dequantized>(problem, visit);
  }

  template <Element E, InputPath Path, class Visit>
  static auto with_path(const core::Problem& problem, Visit visit) {
    return with_head_size<E, false, Path>(problem, [&]<class V>(V) { return visit(Config<V>{}); });
  }
};

template <class Visit>
auto with_fp8_qk(const core::Problem& problem, Visit visit) {
  return Configs::with_path<Element::f16, InputPath::fp8_qk>(problem, visit);
}

// Only a launch says whether k and v are requantised copies, so there is room for both ways.
size_t workspace_bytes(const core::Problem& problem, const core::Device& device) {
  const size_t own = variant_workspace<Call, Configs>(problem, device);
  if (problem.q.scaling != core::Scaling::blocks_of_dims ||
      problem.k.scaling != core::Scaling::per_head)
    return own;
  return core::greater(own, with_fp8_qk(problem, [&]<class C>(C) {
                         return Call<C>(problem, device, nullptr).prepared.arena.used();
                       }));
}

void launch(const core::Problem& problem, const core::Launch& launch) {
  if (launch.original == nullptr) return launch_variant<Call, Configs>(problem, launch);
  const auto run = [&](const core::Problem& each) {
    return [&]<class C>(C) {
      Call<C>(each, launch.device, launch.workspace)
          .run(launch, static_cast<float*>(problem.k.scales.data));
    };
  };
  with_fp8_qk(problem, run(problem));
  Configs::with(*launch.original, run(*launch.original));
}

}  // namespace

const Launcher for_8_bit_inputs{workspace_bytes, launch};

}  // namespace rapt::cuda::sm90
