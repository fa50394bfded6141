// The staged decode's kernels for 16-bit inputs.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_staged.cuh"

namespace rapt::cuda::decode {
namespace {

struct Mainloops {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const auto as_mainloop = [&]<class V>(V) {
      return visit(std::type_identity<StagedMainloop<V>>{});
    };
    if (!needs_narrow_loads(problem)) return HalfVariants::with<false>(problem, as_mainloop);
    using enum core::Element;
    return problem.q.element == bf16
               ? with_head_size<bf16, true, InputPath::native, false>(problem, as_mainloop)
               : with_head_size<f16, true, InputPath::native, false>(problem, as_mainloop);
  }
};

}  // namespace

const Launcher staged = kLauncher<NamedCall, Mainloops>;

}  // namespace rapt::cuda::decode
