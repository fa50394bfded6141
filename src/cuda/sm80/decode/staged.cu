// The staged decode's kernels for 16-bit inputs.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_staged.cuh"

namespace rapt::cuda::decode {
namespace {

// Score modifiers cost a decode so little that there are no variants without them.
struct Mainloops {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const auto as_mainloop = [&]<class V>(V) {
      return visit(std::type_identity<StagedMainloop<V>>{});
    };
    return problem.q.element == core::Element::bf16
               ? with_head_size<core::Element::bf16, true, InputPath::native, false>(problem,
                                                                                     as_mainloop)
               : with_head_size<core::Element::f16, true, InputPath::native, false>(problem,
                                                                                    as_mainloop);
  }
};

}  // namespace

const Launcher staged = kLauncher<NamedCall, Mainloops>;

}  // namespace rapt::cuda::decode
