// The Hopper prefill's kernels for 8-bit inputs.
#include "cuda/sm90/prefill/launch.cuh"

namespace rapt::cuda::sm90 {
namespace {

using core::Element;

constexpr KernelTraits traits_for(int qk_dim, int v_dim, Element element, Feed feed) {
  KernelTraits design{
      .qk_dim = qk_dim, .v_dim = v_dim, .keys = 128, .feed = feed, .byte_stages = 2};
  design.producer_registers = 32;
  // One is too slow for two inputs that become bfloat16, but the widest sums leave room for no
  // more.
  design.converters = element == Element::f16 || v_dim > 128 ? 1 : 2;
  design.converter_registers = design.converters == 1 ? 48 : v_dim == 64 ? 40 : 32;
  if (feed == Feed::widened) {
    design.keys = qk_dim > 128 ? 64 : 128;
    design.byte_stages = qk_dim == 128 || qk_dim == 256 ? 1 : 2;
    return design;
  }
  design.keys = v_dim > 128 ? 64 : 128;
  design.key_stages = 4;
  design.queries_in_registers = design.chain = feed == Feed::fp8 && qk_dim <= 128;
  return design;
}

template <class V, Feed F>
struct Choice : V {
  static constexpr KernelTraits kTraits = traits_for(V::kQkDim, V::kVDim, V::kElement, F);
  using Exact = Choice<V, Feed::widened>;
};

Feed feed_for(const core::Problem& problem) {
  if (problem.q.element != Element::e4m3 || problem.k.element != Element::e4m3 ||
      problem.q.scaling != problem.k.scaling)
    return Feed::widened;
  // One sequence's values can make the whole batch fall back.
  if (problem.batch_invariant) return Feed::widened;
  if (problem.q.scaling == core::Scaling::blocks_of_dims) return Feed::levelled;
  return problem.v.scaling == core::Scaling::per_head ? Feed::fp8 : Feed::widened;
}

struct Choices {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const Feed feed = feed_for(problem);
    if (feed == Feed::fp8) return with_feed<Element::f16, Feed::fp8>(problem, visit);
    if (feed == Feed::levelled) return with_feed<Element::bf16, Feed::levelled>(problem, visit);
    return widening_for(problem).element == Element::bf16
               ? with_feed<Element::bf16, Feed::widened>(problem, visit)
               : with_feed<Element::f16, Feed::widened>(problem, visit);
  }

  template <Element E, Feed F, class Visit>
  static auto with_feed(const core::Problem& problem, Visit visit) {
    return with_head_size<E, false, Inputs::widened>(
        problem, [&]<class V>(V) { return visit(Choice<V, F>{}); });
  }
};

}  // namespace

const Launcher for_8_bit_inputs = kLauncher<Call, Choices>;

}  // namespace rapt::cuda::sm90
