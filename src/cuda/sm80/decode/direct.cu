// The direct decode's kernels.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_direct.cuh"

namespace rapt::cuda::decode {
namespace {

using core::Element;

struct Mainloops {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const auto per_head = [&]<class V>(V) {
      return visit(std::type_identity<DirectMainloop<V>>{});
    };
    const auto in_blocks = [&]<class V>(V) {
      return visit(std::type_identity<DirectMainloop<V, true>>{});
    };
    if (!core::has_quantized_input(problem)) return DirectHalfVariants::with(problem, per_head);
    if (dequantization_for(problem).path == InputPath::two_terms)
      return with_direct_size<Element::f16, InputPath::two_terms>(problem, in_blocks);
    return problem.k.scaling == core::Scaling::per_head
               ? with_direct_size<Element::f16, InputPath::dequantized>(problem, per_head)
               : with_direct_size<Element::bf16, InputPath::dequantized>(problem, in_blocks);
  }
};

}  // namespace

const Launcher direct = kLauncher<NamedCall, Mainloops>;

}  // namespace rapt::cuda::decode
