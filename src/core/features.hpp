// What a problem asks of a kernel. Each kernel and each fast path lists the features that it
// serves, so whatever is added here is declined by all of them until one lists it.
#pragma once

#include <array>
#include <bit>
#include <initializer_list>

#include "core/formats/scales.hpp"

namespace rapt::core {

// Each feature, with the words by which `explain` and the support table name it.
// clang-format off
#define RAPT_FEATURES(FEATURE)                                         \
  FEATURE(float64, "float64")                                          \
  FEATURE(float32, "float32")                                          \
  FEATURE(float16, "float16")                                          \
  FEATURE(bfloat16, "bfloat16")                                        \
  FEATURE(mixed_floats, "inputs of different float types")             \
  FEATURE(fp8, "FP8")                                                  \
  FEATURE(fp8_blocks, "FP8 with scales for blocks of a row")           \
  FEATURE(mxfp8, "MXFP8")                                              \
  FEATURE(blocks_of_tokens, "a v blocked along tokens")                \
  FEATURE(e5m2, "e5m2")                                                \
  FEATURE(quantized_q, "an 8-bit q")                                   \
  FEATURE(partly_quantized, "a float k or v beside 8-bit inputs")      \
  FEATURE(quantized_out, "an 8-bit out")                               \
  FEATURE(packed_queries, "packed queries")                            \
  FEATURE(packed_keys, "packed keys")                                  \
  FEATURE(paged_keys, "page_table")                                    \
  FEATURE(q_lens, "q_lens")                                            \
  FEATURE(kv_lens, "kv_lens")                                          \
  FEATURE(kv_starts, "kv_starts")                                      \
  FEATURE(right_bound, "causal or a window's right side")              \
  FEATURE(left_bound, "a window's left side")                          \
  FEATURE(q_offset, "q_offset")                                        \
  FEATURE(q_offsets, "a q_offset for each sequence")                   \
  FEATURE(odd_scale, "a scale outside 2^-60 to 2^30")                  \
  FEATURE(softcap, "softcap")                                          \
  FEATURE(mask, "mask")                                                \
  FEATURE(alibi, "alibi_slopes")                                       \
  FEATURE(qv, "qv")                                                    \
  FEATURE(indices, "indices")                                          \
  FEATURE(key_ranges, "key_ranges")                                    \
  FEATURE(sinks, "sinks")                                              \
  FEATURE(lse, "return_lse")                                           \
  FEATURE(fill, "filling the rows of no sequence")                     \
  FEATURE(num_splits, "num_splits")                                    \
  FEATURE(batch_invariant, "batch_invariant")                          \
  FEATURE(head_scales, "head scales beside 16-bit inputs")             \
  FEATURE(some_sequences, "only some of a batch's sequences")          \
  FEATURE(made_up, "a made-up feature")
// clang-format on

#define RAPT_ENUMERATOR(id, words) id,
#define RAPT_WORDS(id, words) words,
#define RAPT_REFUSAL(id, words) "it does not serve " words,
enum class Feature : uint8_t { RAPT_FEATURES(RAPT_ENUMERATOR) };
inline constexpr std::array kFeatureNames{RAPT_FEATURES(RAPT_WORDS)};
inline constexpr std::array kFeatureRefusals{RAPT_FEATURES(RAPT_REFUSAL)};
#undef RAPT_ENUMERATOR
#undef RAPT_WORDS
#undef RAPT_REFUSAL
#undef RAPT_FEATURES

class Features {
 public:
  RAPT_SHARED constexpr Features() {}  // NOLINT(modernize-use-equals-default): for both devices
  RAPT_SHARED constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) add(feature);
  }

  RAPT_SHARED constexpr void add(Feature feature, bool present = true) {
    bits_ |= uint64_t{present} << static_cast<int>(feature);
  }
  RAPT_SHARED constexpr bool has(Feature feature) const {
    return (bits_ >> static_cast<int>(feature) & 1) != 0;
  }
  RAPT_SHARED constexpr Features operator|(Features other) const {
    other.bits_ |= bits_;
    return other;
  }
  RAPT_SHARED constexpr bool includes(Features wanted) const {
    return (wanted.bits_ & ~bits_) == 0;
  }

  // Names the first of `wanted` that is not among these, or is null if there is none.
  [[nodiscard]] constexpr const char* refusal_of(Features wanted) const {
    return includes(wanted) ? nullptr : kFeatureRefusals[std::countr_zero(wanted.bits_ & ~bits_)];
  }

 private:
  static_assert(kFeatureNames.size() <= 64);
  uint64_t bits_ = 0;
};

// Shorthands for declarations. A new feature joins none of them, since that would declare it for
// code that has never heard of it.
inline constexpr Features kHalfTypes{Feature::float16, Feature::bfloat16};
inline constexpr Features kWideTypes{Feature::float64, Feature::float32};
inline constexpr Features k8BitFormats{Feature::fp8, Feature::mxfp8, Feature::blocks_of_tokens,
                                       Feature::e5m2, Feature::quantized_q};
inline constexpr Features kAnyInputTypes =
    kHalfTypes | kWideTypes | k8BitFormats |
    Features{Feature::mixed_floats, Feature::partly_quantized};
inline constexpr Features kRaggedBatches{
    Feature::packed_queries, Feature::packed_keys, Feature::paged_keys, Feature::q_lens,
    Feature::kv_lens,        Feature::kv_starts,   Feature::q_offsets,  Feature::fill};
inline constexpr Features kBands{Feature::right_bound, Feature::left_bound, Feature::q_offset};
inline constexpr Features kScoreModifiers{Feature::odd_scale, Feature::softcap, Feature::mask,
                                          Feature::alibi};
// No caller can ask for these. Only the problems that rapt derives from a call have them.
inline constexpr Features kInternalFeatures{Feature::head_scales, Feature::some_sequences,
                                            Feature::made_up};

RAPT_SHARED Features features_of(const Problem& problem) {
  // This names every field, so a new one does not compile until it has been thought of here.
  [[maybe_unused]] const auto& [batch, q_heads, kv_heads, qk_dim, v_dim, q, k, v, out, lse, queries,
                                keys, kv_starts, pages, left, right, q_offsets, q_offset,
                                least_q_offset, most_q_offset, bottom_right, scale, softcap, mask,
                                alibi_slopes, sinks, num_splits, batch_invariant, fills_out,
                                fills_lse, served, ranges, lists, qv, has_made_up_feature] =
      problem;
  static_assert(kFormatCount == 8, "a new format needs a feature below");
  Features features;
  const Operand* first_float = nullptr;
  for (const Operand* input : {&q, &k, &v, &qv}) {
    if (input == &qv && !problem.has_qv()) continue;
    features.add(Feature::float64, input->element == Element::f64);
    features.add(Feature::float32, input->element == Element::f32);
    features.add(Feature::float16, input->element == Element::f16);
    features.add(Feature::bfloat16, input->element == Element::bf16);
    features.add(Feature::e5m2, input->element == Element::e5m2);
    features.add(Feature::fp8, input->scaling == Scaling::per_head);
    features.add(Feature::fp8_blocks, input->scaling == Scaling::fp8_blocks);
    features.add(Feature::mxfp8, input->scaling == Scaling::blocks_of_dims);
    features.add(Feature::mxfp8, input->scaling == Scaling::blocks_of_tokens);
    features.add(Feature::blocks_of_tokens, input->scaling == Scaling::blocks_of_tokens);
    if (is_quantized(*input)) continue;
    features.add(Feature::head_scales, input->scales.data != nullptr);
    if (first_float == nullptr) first_float = input;
    features.add(Feature::mixed_floats, input->element != first_float->element);
  }
  features.add(Feature::quantized_q, is_quantized(q) || is_quantized(qv));
  features.add(Feature::partly_quantized,
               has_quantized_input(problem) && !(is_quantized(k) && is_quantized(v)));
  features.add(Feature::quantized_out, is_quantized(out));
  features.add(Feature::packed_queries, queries.storage == Storage::packed);
  features.add(Feature::packed_keys, keys.storage == Storage::packed);
  features.add(Feature::paged_keys, keys.storage == Storage::paged);
  features.add(Feature::q_lens, bool{queries.lens});
  features.add(Feature::kv_lens, bool{keys.lens});
  features.add(Feature::kv_starts, bool{kv_starts});
  features.add(Feature::right_bound, right != kOpenWindow);
  features.add(Feature::left_bound, left != kOpenWindow);
  features.add(Feature::q_offset, !bottom_right);
  features.add(Feature::q_offsets, bool{q_offsets});
  features.add(Feature::odd_scale, !folds_into_exp2(scale));
  features.add(Feature::softcap, softcap != 0);
  features.add(Feature::mask, bool{mask});
  features.add(Feature::alibi, bool{alibi_slopes});
  features.add(Feature::qv, problem.has_qv());
  features.add(Feature::indices, bool{lists});
  features.add(Feature::key_ranges, bool{ranges});
  features.add(Feature::sinks, bool{sinks});
  features.add(Feature::lse, lse.data != nullptr);
  features.add(Feature::fill, fills_out || fills_lse);
  features.add(Feature::num_splits, num_splits != 0);
  features.add(Feature::batch_invariant, batch_invariant);
  features.add(Feature::some_sequences, served.least > 0 || served.most < kMaxTokens);
  features.add(Feature::made_up, has_made_up_feature);
  return features;
}

// A quicker way through a kernel, which is right only for problems with no other features.
struct FastPath {
  const char* name;
  Features features;

  RAPT_SHARED bool serves(const Problem& problem) const {
    return features.includes(features_of(problem));
  }
};

// Every sequence has the same lengths and positions, which the host knows. It can then plan the
// whole batch from one sequence.
inline constexpr FastPath kEqualLengths{
    "equal lengths",
    kAnyInputTypes | kBands | kScoreModifiers |
        Features{Feature::fp8_blocks, Feature::qv, Feature::indices, Feature::key_ranges,
                 Feature::sinks, Feature::lse, Feature::num_splits, Feature::batch_invariant,
                 Feature::head_scales, Feature::quantized_out}};

// A score is just a positive multiple of q.k, so the scale can fold into exp2.
inline constexpr FastPath kUnmodifiedScores{
    "unmodified scores",
    kAnyInputTypes | kRaggedBatches | kBands |
        Features{Feature::fp8_blocks, Feature::qv, Feature::sinks, Feature::lse,
                 Feature::num_splits, Feature::batch_invariant, Feature::head_scales,
                 Feature::some_sequences, Feature::quantized_out}};

// A row that sees a key is finished by `normalize`, with no need of `finish_row`.
inline constexpr FastPath kNormalizeOnly{
    "normalize only",
    kAnyInputTypes | kRaggedBatches | kBands |
        Features{Feature::fp8_blocks, Feature::odd_scale, Feature::softcap, Feature::mask,
                 Feature::qv, Feature::indices, Feature::key_ranges, Feature::lse,
                 Feature::num_splits, Feature::batch_invariant, Feature::head_scales,
                 Feature::some_sequences, Feature::quantized_out}};

}  // namespace rapt::core
