// The host's side of the float32 kernels: what they serve, and the choice of a variant and splits.
#pragma once

#include "cuda/runtime/launch.hpp"
#include "cuda/sm80/float32/arguments.hpp"

namespace rapt::cuda::float32 {

// A Config, as the host needs it.
struct Variant {
  int columns;
  int rows;
  int keys;
  int warps;  // for each slice
  int resident_warps;
  int most_slices;
  bool serves_lists;
  bool is_direct;
  float step_cost;  // the time of one key tile on a full GPU, which is about 3.5 us for most
  int (*shared_bytes)(int slices);
  void (*launch)(const Grid&, const Arguments&, const core::Launch&);
};

// Narrowest slices first.
using Variants = std::span<const Variant>;

// Those of sm80_float32's two main loops.
Variants direct_variants();
Variants warp_variants();

inline constexpr core::Features kFeatures =
    core::kRaggedBatches | core::kBands | core::kScoreModifiers |
    core::Features{core::Feature::float32,       core::Feature::key_ranges,
                   core::Feature::sinks,         core::Feature::lse,
                   core::Feature::num_splits,    core::Feature::batch_invariant,
                   core::Feature::some_sequences};

// What a CTA that reads lengths for itself can serve in any layout.
inline constexpr core::Features kWithoutPlan =
    core::kAnyInputTypes | core::kBands |
    core::Features{core::Feature::fp8_blocks, core::Feature::q_lens,    core::Feature::kv_lens,
                   core::Feature::kv_starts,  core::Feature::q_offsets, core::Feature::odd_scale,
                   core::Feature::softcap,    core::Feature::mask,      core::Feature::qv,
                   core::Feature::key_ranges, core::Feature::sinks,     core::Feature::lse};

// No sequence's place depends on another's lengths, and a split row is finished without its own.
inline constexpr core::FastPath kPaddedBatch{
    "padded batch", kWithoutPlan | core::Features{core::Feature::paged_keys}};

// Any layout. A split row is again finished without its sequence's lengths.
inline constexpr core::FastPath kCountedBatch{
    "counted batch",
    kWithoutPlan | core::Features{core::Feature::packed_queries, core::Feature::packed_keys,
                                  core::Feature::paged_keys, core::Feature::fill}};

// Nothing is split, and there is no page table to check.
inline constexpr core::FastPath kPackedPrompts{
    "packed prompts",
    kWithoutPlan | core::Features{core::Feature::packed_queries, core::Feature::packed_keys,
                                  core::Feature::fill, core::Feature::alibi}};

inline constexpr std::array kFastPaths{core::kEqualLengths, kPaddedBatch, kCountedBatch,
                                       kPackedPrompts, core::kNormalizeOnly};

// How many slices of `columns` a problem's heads take.
struct Slices {
  int of_k;
  int of_dots;
  int all;

  Slices(const core::Problem& problem, int columns);
};

// The mean over the batch, as far as the host can tell.
int64_t mean_length(const core::Problem& problem, const core::Tokens& tokens);

// Whether a call is fastest in the direct main loop.
bool suits_direct_loop(const core::Problem& problem, const core::Device& device);

// The limits that all variants have.
core::Support can_count_and_mask(const core::Problem& problem);

void launch_list_tiles(const Arguments& arguments, const core::Launch& launch);

size_t workspace_bytes(Variants variants, const core::Problem& problem, const core::Device& device);
void launch(Variants variants, const core::Problem& problem, const core::Launch& launch);

// The same for a table entry.
template <auto VariantsFor>
size_t workspace_with(const core::Problem& problem, const core::Device& device) {
  return workspace_bytes(VariantsFor(problem, device), problem, device);
}

template <auto VariantsFor>
void launch_with(const core::Problem& problem, const core::Launch& settings) {
  launch(VariantsFor(problem, settings.device), problem, settings);
}

}  // namespace rapt::cuda::float32
