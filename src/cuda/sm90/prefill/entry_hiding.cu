// The Hopper prefill's kernels for boolean masks, key ranges and lists, with no other modifier.
#include "cuda/sm90/prefill/launch.cuh"

namespace rapt::cuda::sm90 {
namespace {

using core::Element;

struct Configs {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    return problem.q.element == Element::bf16 ? with_element<Element::bf16>(problem, visit)
                                              : with_element<Element::f16>(problem, visit);
  }

  template <Element E, class Visit>
  static auto with_element(const core::Problem& problem, Visit visit) {
    return with_head_size<E, false, InputPath::native, /*Has96=*/true, /*HasWide=*/false>(
        problem, [&]<class V>(V) { return visit(HidingConfig<V>{}); });
  }
};

}  // namespace

const Launcher for_hidden_keys = kLauncher<Call, Configs>;

}  // namespace rapt::cuda::sm90
