// What the tensor-core kernels have in common on the host.
#pragma once

#include "core/formats/scales.hpp"
#include "cuda/runtime/prepared_job.hpp"
#include "cuda/variant.hpp"

namespace rapt::cuda {

// The fast paths of the shared schedulers, softmax and epilogue.
inline constexpr std::array kSharedFastPaths{core::kEqualLengths, core::kUnmodifiedScores,
                                             core::kNormalizeOnly};

struct HeadSizeLimit {
  int32_t most;
  const char* refusal;
};

inline constexpr HeadSizeLimit kUpTo256{256,
                                        "it needs head sizes that are multiples of 8, up to 256"};

// Whether 16-byte loads can serve a problem's head sizes and strides.
core::Support tensor_cores_can_implement(const core::Problem& problem,
                                         HeadSizeLimit limit = kUpTo256);

// The same for the two latent kernels, and whether a problem is one that the others may decline.
core::Support latent_kernels_can_implement(const core::Problem& problem);
core::Support needs_latent_kernel(const core::Problem& problem, const core::Device& device);

// The longest that a sequence's queries are likely to be. A packed batch can be longer only if some
// of its sequences are empty, and then takes more tiles.
inline int32_t likely_queries(const core::Problem& problem) {
  const int64_t others = problem.queries.storage == core::Storage::packed ? problem.batch - 1 : 0;
  return static_cast<int32_t>(
      core::clamp<int64_t>(problem.queries.capacity - others, 1, core::kMaxTokens));
}

// How 8-bit inputs reach 16-bit matmuls.
struct Dequantization {
  core::Element element;
  InputPath path;
};

Dequantization dequantization_for(const core::Problem& problem);

// Calls visit(Variant<...>{}) with the head sizes that serve the problem. Without HasWide, it has
// none over 128.
template <core::Element E, bool HasModifiers, InputPath I, bool Has96 = I == InputPath::native,
          bool HasWide = true, class Visit>
auto with_head_size(const core::Problem& problem, Visit visit) {
  const int widest = core::greater(problem.qk_dim, problem.v_dim);
  if (widest <= 64) return visit(Variant<E, HasModifiers, 64, 64, I>{});
  if constexpr (Has96) {
    if (widest <= 96) return visit(Variant<E, HasModifiers, 96, 96, I>{});
  }
  if constexpr (HasWide) {
    if (widest > 192 || problem.v_dim > 128) return visit(Variant<E, HasModifiers, 256, 256, I>{});
    if (widest > 128) return visit(Variant<E, HasModifiers, 192, 128, I>{});
  }
  return visit(Variant<E, HasModifiers, 128, 128, I>{});
}

// These two do the same with the whole variant, for 16-bit inputs and for 8-bit ones. Each kernel
// compiles them in separate files, which build side by side.
struct HalfVariants {
  template <bool Has96 = true, class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    return problem.q.element == core::Element::bf16
               ? with_scores<core::Element::bf16, Has96>(problem, visit)
               : with_scores<core::Element::f16, Has96>(problem, visit);
  }

 private:
  template <core::Element E, bool Has96, class Visit>
  static auto with_scores(const core::Problem& problem, Visit visit) {
    return core::kUnmodifiedScores.serves(problem)
               ? with_head_size<E, false, InputPath::native, Has96>(problem, visit)
               : with_head_size<E, true, InputPath::native, Has96>(problem, visit);
  }
};

struct QuantizedVariants {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const Dequantization dequantization = dequantization_for(problem);
    if (dequantization.path == InputPath::two_terms)
      return with_head_size<core::Element::f16, true, InputPath::two_terms>(problem, visit);
    return dequantization.element == core::Element::bf16
               ? with_head_size<core::Element::bf16, true, InputPath::dequantized>(problem, visit)
               : with_head_size<core::Element::f16, true, InputPath::dequantized>(problem, visit);
  }
};

// The last two fields of a core::Implementation.
struct Launcher {
  size_t (*workspace_bytes)(const core::Problem&, const core::Device&);
  void (*launch)(const core::Problem&, const core::Launch&);
};

// For a kernel whose Call<Variant>(problem, device, workspace) lays out the workspace in `prepared`
// and has run(launch).
template <template <class> class Call, class Variants = HalfVariants>
size_t variant_workspace(const core::Problem& problem, const core::Device& device) {
  return Variants::with(
      problem, [&]<class V>(V) { return Call<V>(problem, device, nullptr).prepared.arena.used(); });
}

template <template <class> class Call, class Variants = HalfVariants>
void launch_variant(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  Variants::with(
      problem, [&]<class V>(V) { Call<V>(problem, launch.device, launch.workspace).run(launch); });
}

template <template <class> class Call, class Variants>
inline constexpr Launcher kLauncher{variant_workspace<Call, Variants>,
                                    launch_variant<Call, Variants>};

// For a kernel that has several launchers.
template <const Launcher& (*Choose)(const core::Problem&)>
size_t chosen_workspace(const core::Problem& problem, const core::Device& device) {
  return Choose(problem).workspace_bytes(problem, device);
}

template <const Launcher& (*Choose)(const core::Problem&)>
void launch_chosen(const core::Problem& problem, const core::Launch& launch) {
  Choose(problem).launch(problem, launch);
}

template <template <class> class Call, const Launcher& For8Bits>
const Launcher& by_input_width(const core::Problem& problem) {
  return core::has_quantized_input(problem) ? For8Bits : kLauncher<Call, HalfVariants>;
}

// How many CTAs the GPU holds at once. The 2 KB cover static shared memory and the 1 KB that a
// multiprocessor reserves for each CTA.
inline int resident_ctas(const core::Device& device, int shared_bytes, int most) {
  return core::clamp(device.shared_bytes_per_multiprocessor / (shared_bytes + 2048), 1, most) *
         device.multiprocessors;
}

}  // namespace rapt::cuda
