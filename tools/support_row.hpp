// One kernel's row of the support table.
#pragma once

#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernel_probe.hpp"

namespace rapt::tools {

inline constexpr std::array kArchitectures{80, 86, 89, 90, 100, 120};

// The hardware that the tests have run on. Nothing in the code can know this.
inline constexpr int kTestedArchitecture = 90;
inline constexpr std::array<std::pair<std::string_view, std::string_view>, 12> kTestedGpuKernels{{
    {"sm90_short", "H200"},
    {"sm80_short", "H200"},
    {"sm80_decode", "H100"},
    {"sm90_prefill", "H100"},
    {"sm90_latent", "H200"},
    {"sm80_latent", "H200"},
    {"sm120_prefill", "H100"},
    {"sm80_prefill", "H100"},
    {"sm90_float32", "H200"},
    {"sm80_float32", "H200"},
    {"cudnn", "H100"},
    {"cuda_general", "H100"},
}};
inline constexpr std::string_view kModelledKernel = "sm100_prefill";
inline constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kTestedCpus{{
    {"portable", "Any CPU: tested on x86-64"},
    {"avx2", "avx2: tested"},
    {"avx512", "avx512: tested"},
    {"avx512bf16", "avx512bf16: tested"},
    {"neon", "neon: tested under QEMU, not on a chip"},
}};

using Words = std::vector<std::string>;
using Probes = std::vector<std::pair<std::string, Probe>>;

inline std::string joined(const Words& words, const std::string& between) {
  std::string text;
  for (const std::string& word : words) text.append(text.empty() ? "" : between).append(word);
  return text.empty() ? "-" : text;
}

inline Probes float_probes() {
  Probes probes;
  for (const auto& [name, dtype] : {std::pair{"bfloat16", DType::bfloat16},
                                    {"float16", DType::float16},
                                    {"float32", DType::float32},
                                    {"float64", DType::float64}})
    probes.push_back({name, {.q = dtype, .kv = dtype}});
  return probes;
}

inline Probes eight_bit_probes(bool with_q) {
  Probes probes;
  for (const auto& [name, format] : {std::pair{"FP8", Format::fp8}, {"MXFP8", Format::mxfp8}}) {
    for (const auto& [suffix, element] :
         {std::pair{" e4m3", DType::e4m3}, {" e5m2", DType::e5m2}}) {
      const Probe probe{.q = with_q ? element : DType::bfloat16, .kv = element, .format = format};
      probes.emplace_back(std::string(name) + suffix, probe);
    }
  }
  return probes;
}

inline Probes option_probes(const Probe& base) {
  const Tensor lens = blank(DType::int32, {1});
  const Tensor per_head = blank(DType::float32, {kHeads});
  Probes probes;
  const auto add = [&](const char* name, const AttentionOptions& options) {
    probes.emplace_back(name, base).second.options = options;
  };
  add("lengths", {.q_lens = lens, .kv_lens = lens});
  add("kv_starts", {.kv_starts = lens});
  add("packing", {.layout = Layout::thd, .q_lens = lens, .kv_lens = lens});
  add("pages", {.kv_lens = lens, .page_table = blank(DType::int32, {1, 1})});
  add("causal", {.causal = true});
  add("window", {.window = {8, 8}});
  add("softcap", {.softcap = 30});
  add("mask", {.mask = blank(DType::boolean, {kTokens, kTokens})});
  add("alibi_slopes", {.alibi_slopes = per_head});
  add("sinks", {.sinks = per_head});
  add("num_splits", {.num_splits = 2});
  add("batch_invariant", {.batch_invariant = true});
  const Tensor pair = blank(DType::int32, {2});
  add("lists of single keys", {.indices = pair});
  add("lists of blocks", {.indices = pair, .index_block = {128, 128}});
  add("key_ranges", {.key_ranges = pair});
  add("qv", {.qv = input(base, base.q, base.v_dim, false)});
  probes.emplace_back("unaligned rows", base).second.unaligned = true;
  return probes;
}

class Row {
 public:
  explicit Row(const core::Kernel& kernel) : kernel_(kernel) {
    if (kernel.device == core::DeviceKind::cpu) {
      describe_cpu();
    } else if (kernel.absence == nullptr) {
      describe_gpus();
    }
  }

  // False where this build has only the kernel's name.
  [[nodiscard]] bool is_built() const { return !hardware_.empty(); }

  [[nodiscard]] std::string cells() const {
    const Probes floats = float_probes();
    const Probes caches = eight_bit_probes(false);
    const Probes all_narrow = eight_bit_probes(true);
    const std::optional<Probe> narrow = first_taken({&caches, &all_narrow});
    const std::optional<Probe> base = first_taken({&floats, &caches, &all_narrow});
    if (!base) throw std::runtime_error(std::string(kernel_.name) + " takes no type that is tried");
    const auto limit = [&](std::string (Row::*words)(const Probe&) const) {
      const std::string of_floats = (this->*words)(*base);
      const std::string other = narrow ? (this->*words)(*narrow) : of_floats;
      return other == of_floats ? of_floats : of_floats + ". With 8 bits: " + other;
    };
    return joined({hardware_, joined(names_of(floats, true), ", "), formats(caches),
                   formats(all_narrow), limit(&Row::head_sizes), limit(&Row::declined_options)},
                  " | ");
  }

 private:
  void describe_cpu() {
    const std::string_view name = std::string_view(kernel_.name).substr(sizeof "cpu");
    const std::string_view instructions = name.substr(0, name.find('_'));
    hardware_ = std::string(instructions) + ": compiled, not run";
    for (const auto& [tested, words] : kTestedCpus) {
      if (tested == instructions) hardware_ = words;
    }
  }

  void describe_gpus() {
    Words states;
    Words untested;
    std::string card;
    for (const auto& [tested, on] : kTestedGpuKernels) {
      if (tested == kernel_.name) card = on;
    }
    for (const int architecture : kArchitectures) {
      const core::Device gpu{.kind = core::DeviceKind::cuda, .architecture = architecture};
      if (!kernel_.runs_on(gpu)) continue;
      const std::string name = "sm_" + std::to_string(architecture);
      if (device_.architecture != kTestedArchitecture) device_ = gpu;
      if (architecture == kTestedArchitecture && !card.empty()) {
        states.push_back(joined({name, card}, ": tested on an "));
      } else {
        untested.push_back(name);
      }
    }
    const char* state = kernel_.name == kModelledKernel ? ": run on a model, not on the chip"
                                                        : ": compiled, not run";
    if (!untested.empty()) states.push_back(joined(untested, ", ") + state);
    if (!states.empty()) hardware_ = joined(states, "; ");
  }

  [[nodiscard]] bool accepts(const Probe& probe) const {
    return bool{kernel_.supports(problem_of(probe), device_)};
  }

  [[nodiscard]] Words names_of(const Probes& probes, bool accepted) const {
    Words names;
    for (const auto& [name, probe] : probes) {
      if (accepts(probe) == accepted) names.push_back(name);
    }
    return names;
  }

  [[nodiscard]] std::optional<Probe> first_taken(
      std::initializer_list<const Probes*> groups) const {
    for (const Probes* probes : groups) {
      for (auto [name, probe] : *probes) {
        if (accepts(probe)) return probe;
        probe.v_blocked_along_tokens = true;
        if (accepts(probe)) return probe;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::string declined_options(const Probe& base) const {
    Words names;
    for (size_t index = 0; index < core::kFeatureNames.size(); ++index) {
      const auto feature = static_cast<core::Feature>(index);
      // Dispatch quantises the results of a kernel that does not.
      const bool is_option = !core::kAnyInputTypes.has(feature) &&
                             !core::kInternalFeatures.has(feature) &&
                             feature != core::Feature::quantized_out;
      if (is_option && !kernel_.features.has(feature))
        names.emplace_back(core::kFeatureNames[index]);
    }
    // What it declares, it may still refuse beside this type or layout.
    for (const auto& [name, probe] : option_probes(base)) {
      if (kernel_.features.includes(core::features_of(problem_of(probe))) && !accepts(probe))
        names.push_back(name);
    }
    return joined(names, ", ");
  }

  [[nodiscard]] std::string formats(const Probes& probes) const {
    Words names;
    bool takes_all = true;
    for (auto [name, probe] : probes) {
      const bool along_dim = accepts(probe);
      probe.v_blocked_along_tokens = true;
      const bool along_tokens = accepts(probe);
      takes_all = takes_all && along_dim && along_tokens;
      if (along_dim != along_tokens) name += along_dim ? " (v along Dv)" : " (v along tokens)";
      if (along_dim || along_tokens) names.push_back(name);
    }
    return takes_all ? "All" : joined(names, ", ");
  }

  [[nodiscard]] std::string head_sizes(const Probe& base) const {
    Probe probe = base;
    Words sizes;
    int64_t step = 0;
    int64_t largest = 0;
    for (int64_t dim = 1; dim <= core::kMaxHeadSize; ++dim) {
      probe.dim = probe.v_dim = dim;
      if (!accepts(probe)) continue;
      sizes.push_back(std::to_string(dim));
      step = std::gcd(step, dim);
      largest = dim;
    }
    if (sizes.size() < 3 || step * std::ssize(sizes) != largest) return joined(sizes, ", ");
    return (step > 1 ? "Multiples of " + std::to_string(step) + " to " : "1 to ") + sizes.back();
  }

  const core::Kernel& kernel_;
  core::Device device_;
  std::string hardware_;
};

}  // namespace rapt::tools
