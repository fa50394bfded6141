// The staged decode's kernels for 16-bit inputs.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_staged.cuh"

namespace rapt::cuda::decode {
namespace {

// General scores cost a decode so little that plain ones need no variants of their own.
struct Bodies {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const auto as_body = [&]<class V>(V) { return visit(std::type_identity<Staged<V>>{}); };
    return problem.q.element == core::Element::bf16
               ? with_head_size<core::Element::bf16, true, Inputs::halves, false>(problem, as_body)
               : with_head_size<core::Element::f16, true, Inputs::halves, false>(problem, as_body);
  }
};

}  // namespace

const Launcher staged = kLauncher<NamedCall, Bodies>;

}  // namespace rapt::cuda::decode
