// The Hopper prefill's kernels for 16-bit inputs with head scales, and unmodified scores.
#include "cuda/sm90/prefill/launch.cuh"

namespace rapt::cuda::sm90 {
namespace {

using core::Element;

struct Configs {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const auto visit_config = [&]<class V>(V) { return visit(ScaledConfig<V>{}); };
    return problem.q.element == Element::bf16
               ? with_head_size<Element::bf16, false, InputPath::native, false>(problem,
                                                                                visit_config)
               : with_head_size<Element::f16, false, InputPath::native, false>(problem,
                                                                               visit_config);
  }
};

}  // namespace

const Launcher for_head_scales = kLauncher<Call, Configs>;

}  // namespace rapt::cuda::sm90
