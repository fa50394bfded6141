// The CPU's part of the kernel table.
#include "cpu/backend.hpp"

#include <array>

#include "core/formats/scales.hpp"
#include "cpu/launch.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace rapt::cpu {
namespace {

using core::Device;
using core::Element;
using core::Feature;
using core::Problem;
using core::Support;

constexpr core::Features kOptions =
    core::kRaggedBatches | core::kBands | core::kScoreModifiers |
    core::Features{
        Feature::qv,  Feature::indices,    Feature::key_ranges,      Feature::sinks,
        Feature::lse, Feature::num_splits, Feature::batch_invariant, Feature::quantized_out};
constexpr std::array kFastPaths{core::kEqualLengths, kOutputOnly, kNoRowScorers, kTiny};

bool is_zen5_or_later() {
#ifdef __x86_64__
  static const bool found = [] {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (!__builtin_cpu_is("amd") || __get_cpuid(1, &eax, &ebx, &ecx, &edx) == 0) return false;
    const unsigned family = (eax >> 8 & 0xF) + (eax >> 20 & 0xFF);
    return family >= 0x1A;
  }();
  return found;
#else
  return false;
#endif
}

// The code for one instruction set.
struct Build {
  bool (*available)(const Device&);
  const Routines* single;
  const Routines* wide;  // for float64
  core::Features input_types = core::kAnyInputTypes | core::Features{Feature::fp8_blocks};

  [[nodiscard]] Routines routines(const Problem& problem) const {
    Routines chosen = problem.q.element == Element::f64 ? *wide : *single;
    if (is_zen5_or_later()) chosen.reading = kZen5Reading;
    return chosen;
  }
};

bool always(const Device& /*unused*/) { return true; }

constexpr Build kPortable{always, &kPortableFloat, &kPortableDouble};

// Another architecture's kernels keep their entries, so that every build has the same table.
constexpr Build kForeign{[](const Device&) { return false; }, &kPortableFloat, &kPortableDouble};

#ifdef __aarch64__
constexpr Build kNeon{always, &kNeonFloat, &kNeonDouble};
#else
constexpr Build kNeon = kForeign;
#endif

#ifdef __x86_64__
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

bool has_avx2(const Device& /*unused*/) {
  // Asked once, because a virtual machine traps each cpuid.
  static const bool found =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  return found;
}

bool has_avx512(const Device& device) {
  return has_avx2(device) && __builtin_cpu_supports("avx512f") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

bool has_avx512bf16(const Device& device) {
  return has_avx512(device) && __builtin_cpu_supports("avx512bf16");
}

constexpr Build kAvx2{has_avx2, &kAvx2Float, &kAvx2Double};
constexpr Build kAvx512{has_avx512, &kAvx512Float, &kAvx512Double};
constexpr Build kAvx512Bf16{has_avx512bf16, &kAvx512Pairs, nullptr, {Feature::bfloat16}};
#else
constexpr Build kAvx2 = kForeign;
constexpr Build kAvx512 = kForeign;
constexpr Build kAvx512Bf16{kForeign.available, kForeign.single, nullptr, {Feature::bfloat16}};
#endif

template <const Build& kBuild, Phase kPhase>
constexpr core::Kernel make_kernel(const char* name) {
  const auto is_default_for = [](const Problem& problem, const Device&) {
    if (kPhase == Phase::decode && !suits_decode(problem, kBuild.routines(problem)))
      return Support::cannot("a sequence has enough query rows for each KV head to suit prefill");
    return Support{};
  };
  // The kernels keep their own scratch memory, whose size depends on the threads they are given.
  const auto workspace_bytes = [](const Problem&, const Device&) { return size_t{0}; };
  const auto run = [](const Problem& problem, const core::Launch& how) {
    launch(problem, kBuild.routines(problem), kPhase, how.threads);
  };
  return {{.features = kBuild.input_types | kOptions,
           .fast_paths = kFastPaths,
           .is_default_for = is_default_for,
           .workspace_bytes = workspace_bytes,
           .launch = run},
          name,
          core::DeviceKind::cpu,
          kBuild.available};
}

constexpr std::array kKernels{
    make_kernel<kAvx512Bf16, Phase::decode>("cpu_avx512bf16_decode"),
    make_kernel<kAvx512Bf16, Phase::prefill>("cpu_avx512bf16_prefill"),
    make_kernel<kAvx512, Phase::decode>("cpu_avx512_decode"),
    make_kernel<kAvx512, Phase::prefill>("cpu_avx512_prefill"),
    make_kernel<kAvx2, Phase::decode>("cpu_avx2_decode"),
    make_kernel<kAvx2, Phase::prefill>("cpu_avx2_prefill"),
    make_kernel<kNeon, Phase::decode>("cpu_neon_decode"),
    make_kernel<kNeon, Phase::prefill>("cpu_neon_prefill"),
    make_kernel<kPortable, Phase::decode>("cpu_portable_decode"),
    make_kernel<kPortable, Phase::prefill>("cpu_portable_prefill"),
};

}  // namespace

std::span<const core::Kernel> kernels() { return kKernels; }

}  // namespace rapt::cpu
