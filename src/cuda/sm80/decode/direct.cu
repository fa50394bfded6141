// The direct decode's kernels.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_direct.cuh"

namespace rapt::cuda::decode {
namespace {

using core::Element;

struct Mainloops {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    if (!core::has_quantized_input(problem))
      return problem.q.element == Element::bf16
                 ? sized<Element::bf16, InputPath::native>(problem, visit)
                 : sized<Element::f16, InputPath::native>(problem, visit);
    const Dequantization dequantization = dequantization_for(problem);
    if (dequantization.path == InputPath::two_terms)
      return sized<Element::f16, InputPath::two_terms, true>(problem, visit);
    return problem.k.scaling == core::Scaling::per_head
               ? sized<Element::f16, InputPath::dequantized>(problem, visit)
               : sized<Element::bf16, InputPath::dequantized, true>(problem, visit);
  }

  template <Element E, InputPath I, bool Blocks = false, class Visit>
  static auto sized(const core::Problem& problem, Visit visit) {
    const auto as_mainloop = [&]<int QkDim, int VDim> {
      return visit(std::type_identity<DirectMainloop<Variant<E, true, QkDim, VDim, I>, Blocks>>{});
    };
    return core::greater(problem.qk_dim, problem.v_dim) <= 64
               ? as_mainloop.template operator()<64, 64>()
               : as_mainloop.template operator()<128, 128>();
  }
};

}  // namespace

const Launcher direct = kLauncher<NamedCall, Mainloops>;

}  // namespace rapt::cuda::decode
