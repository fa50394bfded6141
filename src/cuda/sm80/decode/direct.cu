// The direct decode's kernels.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_direct.cuh"

namespace rapt::cuda::decode {
namespace {

using core::Element;

struct Bodies {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    if (!core::has_quantized_input(problem))
      return problem.q.element == Element::bf16
                 ? sized<Element::bf16, Inputs::halves>(problem, visit)
                 : sized<Element::f16, Inputs::halves>(problem, visit);
    const Widening widening = widening_for(problem);
    if (widening.inputs == Inputs::two_terms)
      return sized<Element::f16, Inputs::two_terms, true>(problem, visit);
    return problem.k.scaling == core::Scaling::per_head
               ? sized<Element::bf16, Inputs::widened>(problem, visit)
               : sized<Element::bf16, Inputs::widened, true>(problem, visit);
  }

  template <Element E, Inputs I, bool Blocks = false, class Visit>
  static auto sized(const core::Problem& problem, Visit visit) {
    const auto as_body = [&]<int QkDim, int VDim> {
      return visit(std::type_identity<Direct<Variant<E, true, QkDim, VDim, I>, Blocks>>{});
    };
    return core::greater(problem.qk_dim, problem.v_dim) <= 64
               ? as_body.template operator()<64, 64>()
               : as_body.template operator()<128, 128>();
  }
};

}  // namespace

const Launcher direct = kLauncher<NamedCall, Bodies>;

}  // namespace rapt::cuda::decode
