// Which problems the Hopper prefill takes, and its 16-bit kernels.
#include "cuda/runtime/quantized_out.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/prefill/launch.cuh"

namespace rapt::cuda {
namespace {

template <class V>
using Call = sm90::Call<sm90::Config<V>>;

using core::Feature;

// With 8-bit inputs the registers leave no room for score modifiers.
constexpr core::FastPath k8BitInputs{
    "8-bit inputs",
    core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
        core::Features{Feature::sinks, Feature::lse, Feature::num_splits, Feature::batch_invariant,
                       Feature::some_sequences, Feature::quantized_out}};
// Not under batch_invariant, where a mask's alignment must not choose the arithmetic.
constexpr core::FastPath kOnlyHiding{
    "keys only hidden", core::kHalfTypes | core::kRaggedBatches | core::kBands |
                            core::Features{Feature::mask, Feature::indices, Feature::key_ranges,
                                           Feature::sinks, Feature::lse, Feature::num_splits,
                                           Feature::some_sequences, Feature::quantized_out}};
constexpr std::array kFastPaths{core::kEqualLengths, core::kUnmodifiedScores, core::kNormalizeOnly,
                                k8BitInputs, kOnlyHiding};

// Head sizes of 160 and 192 are common enough for a variant that the other kernels lack.
struct Variants {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    using core::Element;
    if (problem.qk_dim > 192 || problem.v_dim > 192 || problem.v_dim <= 128 ||
        !core::kUnmodifiedScores.serves(problem))
      return HalfVariants::with(problem, visit);
    return problem.q.element == Element::bf16 ? visit(Variant<Element::bf16, false, 192, 192>{})
                                              : visit(Variant<Element::f16, false, 192, 192>{});
  }
};

int keys_in_tile(const core::Problem& problem) {
  return Variants::with(problem, []<class V>(V) { return sm90::Config<V>::kTraits.keys; });
}

core::Support can_implement(const core::Problem& problem, const core::Device& device) {
  if (const core::Support support = can_write_out(problem, device); !support) return support;
  if (const core::Support support = tensor_cores_can_implement(problem); !support) return support;
  if (core::has_quantized_input(problem) &&
      dequantization_for(problem).path == InputPath::two_terms)
    return core::Support::cannot("it takes no float16 q over MXFP8");
  if (core::has_quantized_input(problem) && !k8BitInputs.serves(problem))
    return core::Support::cannot("it takes 8-bit inputs only with unmodified scores");
  if (problem.lists && problem.lists.keys % keys_in_tile(problem) != 0)
    return core::Support::cannot("it needs indices that name whole key tiles, most often of 128");
  if (!has_mappable_strides(problem.q) || !has_mappable_strides(problem.k) ||
      !has_mappable_strides(problem.v))
    return core::Support::cannot("TMA needs strides from 0 to 2^40 bytes");
  return has_32_bit_coordinates(problem);
}

core::Support is_default_for(const core::Problem& problem, const core::Device&) {
  constexpr int kHalfTile = 64;
  const core::KeyLists& lists = problem.lists;
  const bool shared = core::has_one_list_for_all(problem);
  if (lists &&
      int64_t{shared ? likely_queries(problem) : lists.rows} * problem.group() <= kHalfTile)
    return core::Support::cannot("a list serves too few rows to fill its tiles");
  return {};
}

bool only_hides_keys(const core::Problem& problem) {
  return kOnlyHiding.serves(problem) && !core::kUnmodifiedScores.serves(problem) &&
         core::greater(problem.qk_dim, problem.v_dim) <= 128 &&
         (!problem.mask ||
          (problem.mask.element == core::Element::boolean && sm90::can_map_mask(problem)));
}

const Launcher& launcher_for(const core::Problem& problem) {
  if (only_hides_keys(problem)) return sm90::for_hidden_keys;
  if (core::features_of(problem).has(Feature::head_scales) &&
      core::kUnmodifiedScores.serves(problem))
    return sm90::for_head_scales;
  return core::has_quantized_input(problem) ? sm90::for_8_bit_inputs : kLauncher<Call, Variants>;
}

}  // namespace

extern constexpr core::Implementation sm90_prefill_kernel{
    .features = core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
                core::kScoreModifiers |
                core::Features{Feature::indices, Feature::key_ranges, Feature::sinks, Feature::lse,
                               Feature::num_splits, Feature::batch_invariant, Feature::head_scales,
                               Feature::some_sequences, Feature::quantized_out},
    .fast_paths = kFastPaths,
    .can_implement = can_implement,
    .is_default_for = is_default_for,
    .workspace_bytes = chosen_workspace<launcher_for>,
    .launch = launch_chosen<launcher_for>,
    .takes_requantized = true};

}  // namespace rapt::cuda
