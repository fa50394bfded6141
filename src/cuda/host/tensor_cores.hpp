// What the three tensor-core kernels have in common on the host.
#pragma once

#include "cuda/host/prepared_job.hpp"

namespace rapt::cuda {

// Whether 16-byte loads and 16-bit tensor cores can serve a problem.
core::Verdict judge_for_tensor_cores(const core::Problem& problem);

// What a kernel is compiled for. Smaller head sizes are padded with zeros on their way in.
template <core::Element E, bool General, int QkDim, int VDim>
struct Variant {
  static constexpr core::Element kElement = E;
  static constexpr bool kGeneral = General;
  static constexpr int kQkDim = QkDim;
  static constexpr int kVDim = VDim;
};

namespace detail {

template <core::Element E, bool General, class Visit>
auto with_head_size(const core::Problem& problem, Visit visit) {
  const int widest = core::greater(problem.qk_dim, problem.v_dim);
  if (widest <= 64) return visit(Variant<E, General, 64, 64>{});
  if (widest <= 96) return visit(Variant<E, General, 96, 96>{});
  if (widest <= 128) return visit(Variant<E, General, 128, 128>{});
  if (widest <= 192 && problem.v_dim <= 128) return visit(Variant<E, General, 192, 128>{});
  return visit(Variant<E, General, 256, 256>{});
}

template <core::Element E, class Visit>
auto with_scores(const core::Problem& problem, Visit visit) {
  return problem.plain_scores() ? with_head_size<E, false>(problem, visit)
                                : with_head_size<E, true>(problem, visit);
}

}  // namespace detail

// Calls visit(Variant<...>{}) for the variant that serves the problem.
template <class Visit>
auto with_variant(const core::Problem& problem, Visit visit) {
  return problem.q.element == core::Element::bf16
             ? detail::with_scores<core::Element::bf16>(problem, visit)
             : detail::with_scores<core::Element::f16>(problem, visit);
}

// The table entry of a kernel whose Call<Variant>(problem, device, workspace) lays out the
// workspace in `prepared` and has run(launch).
template <template <class> class Call>
size_t variant_workspace(const core::Problem& problem, const core::Device& device) {
  return with_variant(
      problem, [&]<class V>(V) { return Call<V>(problem, device, nullptr).prepared.arena.used(); });
}

template <template <class> class Call>
void launch_variant(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  with_variant(problem,
               [&]<class V>(V) { Call<V>(problem, launch.device, launch.workspace).run(launch); });
}

// How many blocks share a multiprocessor, which keeps 1 KB for each.
inline int resident_blocks(const core::Device& device, int shared_bytes, int most) {
  return core::clamp(device.shared_bytes_per_multiprocessor / (shared_bytes + 2048), 1, most) *
         device.multiprocessors;
}

inline bool is_sm80_or_later(const core::Device& device) { return device.architecture >= 80; }

}  // namespace rapt::cuda
